"""The commands as users start them, and the readers and converters behind them."""
