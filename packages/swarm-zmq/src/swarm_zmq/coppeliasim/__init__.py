"""A CoppeliaSim scene of wheeled robots, stepped in lockstep through the official remote API client."""
