"""One record per request, which feeds the log, the metrics, the traces and the status page."""
