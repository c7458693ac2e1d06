apiVersion: 1
providers:
  - {name: taichi, type: file, options: {path: /etc/taichi/grafana}}
