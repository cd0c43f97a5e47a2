"""Users' own questions, as flat rows in JSON Lines, a JSON list, CSV or Parquet."""
