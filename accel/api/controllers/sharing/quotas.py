"""The routes for quotas."""


class QuotasController:
    pass
