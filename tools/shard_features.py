"""The same as `python -m vlfast.shard`."""

from vlfast.shard import main

if __name__ == "__main__":
    main()
