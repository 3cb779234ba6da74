"""The ``tdoanet`` command. A command's module is imported only when that command runs."""
