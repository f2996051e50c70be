"""The routes for leases."""


class LeasesController:
    pass
