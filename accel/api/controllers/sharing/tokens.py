"""The routes for tokens."""


class TokensController:
    pass
