"""Data and models at an address: fetching, caching and streaming them."""
