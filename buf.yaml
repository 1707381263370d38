version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  except:
    # Google's AIPs return the resource itself, and StreamRun takes CreateRun's request.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
  ignore: [protos/buf]
breaking:
  use: [WIRE_JSON]
  ignore: [protos/buf]
