"""Several engines as one: the role that serves each, the router over them and the manager that keeps them up."""
