"""An agent that passes each task to an HTTP service: python http_service.py SERVICE_URL [PORT]"""

import sys

import httpx

import routebook


def main(service_url, port=9021):
    with httpx.Client(base_url=service_url, timeout=30) as service:

        def parcels(text):
            """Tracks parcels and says when a delivery will arrive."""
            response = service.get("/parcels", params={"q": text})
            return response.raise_for_status().json()

        routebook.serve(parcels, port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
