"""The roles: plain classes that know nothing of where they run."""
