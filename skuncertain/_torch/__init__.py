"""The only code that imports torch or skorch. Import it only once a net is met."""
