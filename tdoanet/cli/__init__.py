"""The ``tdoanet`` command: it parses the arguments, calls ``tdoanet.pipeline``, and prints the messages."""
