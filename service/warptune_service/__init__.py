"""The service: store, job loop, REST API, fleet and web pages."""
