# An image that serves a run directory, without torch. See docs/serving.md.
FROM python:3.14-slim

COPY requirements-serve.txt /tmp/tailwise/
RUN pip install --no-cache-dir --no-deps -r /tmp/tailwise/requirements-serve.txt
COPY pyproject.toml README.md LICENSE /tmp/tailwise/
COPY src /tmp/tailwise/src
RUN pip install --no-cache-dir --no-deps /tmp/tailwise && useradd --create-home --uid 1000 tailwise

USER tailwise
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["tailwise"]
# The server refuses to start on this address unless TAILWISE_TOKEN is set.
CMD ["serve", "/model", "--host", "0.0.0.0", "--port", "8000"]
