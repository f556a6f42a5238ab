"""Wire protocols of outside simulators."""
