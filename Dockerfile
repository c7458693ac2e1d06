FROM python:3.12.8-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY gateway gateway
# Only --plot needs matplotlib and these others, which are a third of the size.
RUN python -m venv /opt/gateway \
 && /opt/gateway/bin/pip install --no-cache-dir -c constraints.txt . \
 && /opt/gateway/bin/pip uninstall -y matplotlib pillow fonttools contourpy kiwisolver pip

FROM python:3.12.8-slim-bookworm
COPY --from=build /opt/gateway /opt/gateway
RUN useradd --create-home --uid 10001 gateway && install -d -o gateway /var/lib/taichi
USER 10001
ENV PATH=/opt/gateway/bin:$PATH
EXPOSE 8080
ENTRYPOINT ["taichi-gateway"]
CMD ["serve", "--host", "0.0.0.0"]
