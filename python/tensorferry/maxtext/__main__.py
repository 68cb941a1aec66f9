import sys

from tensorferry.maxtext._launch import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
