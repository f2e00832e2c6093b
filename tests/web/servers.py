"""The labelling page's server, in a thread of the test's own process."""

from contextlib import closing, contextmanager

from fieldmark.web.jobs import Jobs
from fieldmark.web.listener import address, listen, running
from fieldmark.web.server import labelling_app


@contextmanager
def labelling_server(labelling, token=None, port=0):
    """Yield its URL, without a closing slash. Give an earlier server's `port` to restart that."""
    with (
        listen("127.0.0.1", port) as listener,
        closing(Jobs(labelling)) as jobs,
        running(labelling_app(labelling, jobs, listener, token), listener),
    ):
        yield address(listener)
