"""The JSON API, with one module for each route group. docs/web.md describes the routes."""
