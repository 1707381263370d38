"""The certificate that a process's listeners show, which a reload reads again."""

import logging
import ssl
from functools import partial

import grpc

from runyard.kit.errors import StartupError
from runyard.kit.node import Change
from runyard.kit.rpc.transport import read_tls_file
from runyard.kit.settings import Settings
from runyard.kit.settings.core import Tls

log = logging.getLogger(__name__)


class Certificates:
    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._authority = read_tls_file(tls.ca_file)
        self._pair = self._read_pair()
        self._for_grpc = self._grpc_configuration()
        self._for_http: ssl.SSLContext | None = None

    def _read_pair(self) -> tuple[bytes, bytes]:
        return read_tls_file(self._tls.key_file) or b"", read_tls_file(self._tls.cert_file) or b""

    def _grpc_configuration(self) -> grpc.ServerCertificateConfiguration:
        authority = self._authority if self._tls.require_client_cert else None
        return grpc.ssl_server_certificate_configuration([self._pair], authority)

    def grpc_credentials(self) -> grpc.ServerCredentials:
        # gRPC asks before each handshake.
        return grpc.dynamic_ssl_server_credentials(self._for_grpc, self._renewal, self._tls.require_client_cert)

    def _renewal(self) -> grpc.ServerCertificateConfiguration:
        return self._for_grpc

    def show_in(self, context: ssl.SSLContext) -> None:
        """Has an HTTP listener's handshakes use the newest certificate."""

        def choose(connection: ssl.SSLObject, *_: object) -> None:
            if self._for_http:
                connection.context = self._for_http

        context.sni_callback = choose

    async def prepare(self, settings: Settings) -> Change:
        tls, pair, context = self._tls, self._read_pair(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(str(tls.cert_file), tls.key_file, password="")
            if tls.require_client_cert and self._authority:
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_verify_locations(cadata=self._authority.decode("ascii", "ignore"))
        except OSError as error:
            raise StartupError(f"tls.cert_file or tls.key_file cannot be used: {error}") from None
        if read_tls_file(tls.ca_file) != self._authority:
            log.warning("the new content of tls.ca_file needs a restart")
        if pair != self._pair and tls.require_client_cert and settings.peers.model_dump(exclude_none=True):
            log.warning("showing the new tls.cert_file to peers, as their client, needs a restart")
        return Change(partial(self._switch, pair, context))

    def _switch(self, pair: tuple[bytes, bytes], context: ssl.SSLContext) -> None:
        self._pair, self._for_http = pair, context
        self._for_grpc = self._grpc_configuration()
