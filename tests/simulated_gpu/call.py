"""The other end of `call_on_simulated_gpu`: `python -m simulated_gpu.call CALL RESULT`."""

import importlib.util
import pickle
import sys
from pathlib import Path


def main(call, result):
    path, name, arguments = pickle.loads(Path(call).read_bytes())
    # By its path, since pytest gives test files names under which they cannot be imported.
    spec = importlib.util.spec_from_file_location(f"called_{Path(path).stem}", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    Path(result).write_bytes(pickle.dumps(getattr(module, name)(*arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
