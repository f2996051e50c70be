"""The routes for usage."""


class UsageController:
    pass
