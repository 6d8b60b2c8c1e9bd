"""vLLM counts its HTTP requests with this package, which the environment lacks. Here nothing is counted."""


class Instrumentator:
    def __init__(self, **options):
        pass

    def add(self):
        return self

    def instrument(self, app):
        return self

    def expose(self, app, **options):
        return self
