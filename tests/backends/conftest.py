from on_ray.conftest import drivers, job  # noqa: F401
