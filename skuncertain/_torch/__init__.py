"""The only code that imports torch or skorch."""
