"""The earlier name of a route."""

from inferry.protocols.base import Route

Endpoint = Route
