"""Writes the Python stubs for protos/ into gen/, or into the folder given."""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2, duration_pb2, field_mask_pb2, timestamp_pb2
from protovalidate._gen.buf.validate import validate_pb

ROOT = Path(__file__).resolve().parent.parent
PLUGINS = Path(sys.executable).parent


def imports() -> bytes:
    """The full validate.proto, which protovalidate ships only as a descriptor, and what it imports."""
    files = descriptor_pb2.FileDescriptorSet()
    for module in (descriptor_pb2, duration_pb2, field_mask_pb2, timestamp_pb2):
        files.file.add().MergeFromString(module.DESCRIPTOR.serialized_pb)
    files.file.add().MergeFromString(validate_pb.desc().proto.to_binary())
    return files.SerializeToString()


def protoc(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments], check=True, cwd=ROOT)


def main(out: Path) -> None:
    out.mkdir(exist_ok=True)
    protos = sorted(ROOT.glob("protos/runyard/v1/*.proto"))
    with tempfile.NamedTemporaryFile() as descriptors:
        descriptors.write(imports())
        descriptors.flush()
        protoc(f"--descriptor_set_in={descriptors.name}", f"--python_out={out}", "buf/validate/validate.proto")
    protoc(
        "-Iprotos",
        f"--plugin={PLUGINS}/protoc-gen-mypy",
        f"--python_out={out}",
        f"--mypy_out=quiet:{out}",
        *(str(path.relative_to(ROOT)) for path in protos),
    )
    protoc(
        "-Iprotos",
        f"--plugin={PLUGINS}/protoc-gen-mypy_grpc",
        f"--grpc_python_out={out}",
        f"--mypy_grpc_out=quiet:{out}",
        *(str(path.relative_to(ROOT)) for path in protos if "\nservice " in path.read_text()),
    )
    (out / "runyard/v1/__init__.py").touch()
    (out / "runyard/v1/py.typed").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT / "gen")
