"""The routes for queue."""


class QueueController:
    pass
