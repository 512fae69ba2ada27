"""Other people's estimators: describing, fitting and reading them."""
