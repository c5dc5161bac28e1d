version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  # The Open Inference Protocol's names are not ours to choose.
  ignore:
    - protos/packcall_server
breaking:
  use:
    - FILE
