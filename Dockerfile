FROM python:3.12-slim-trixie AS build
COPY . /source
RUN python -m venv /opt/routebook && /opt/routebook/bin/pip install --no-cache-dir \
    --constraint /source/deploy/constraints.txt "/source[openai,otel]"

FROM python:3.12-slim-trixie
COPY --from=build /opt/routebook /opt/routebook
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 routebook \
    && install -d -o routebook -m 700 /keys /models /etc/access
USER routebook
WORKDIR /home/routebook
ENV PATH=/opt/routebook/bin:$PATH HF_HOME=/models
CMD ["routebook", "--help"]
