"""serve.py MODULE PORT [OPTION...]: serve MODULE.application on loopback."""

import importlib
import sys


def main():
    module, port = sys.argv[1:3]
    del sys.argv[1:3]  # The services parse the command line on import.
    application = importlib.import_module(module).application

    # Imported late, because a service may monkey-patch the standard library.
    import waitress

    waitress.serve(application, host="127.0.0.1", port=int(port), threads=8)


if __name__ == "__main__":
    main()
