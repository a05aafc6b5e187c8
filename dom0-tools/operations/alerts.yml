# SPDX-License-Identifier: MIT
# Alert rules for Prometheus, on the output of 'xenveil metrics'.
groups:
  - name: xenveil
    rules:
      - alert: XenveilHiddenCodeTouched
        expr: time() - xenveil_last_event_timestamp_seconds{kind=~"read|write|access"} < 3600
        labels:
          severity: critical
        annotations:
          summary: "Something in {{ $labels.guest }} has touched its kernel's hidden code"
      - alert: XenveilIntegrityAttacked
        expr: time() - xenveil_last_event_timestamp_seconds{kind="integrity"} < 3600
        labels:
          severity: critical
        annotations:
          summary: "Something in {{ $labels.guest }} has tried to add code to its kernel, or to change what guards it"
      - alert: XenveilGuestCrashed
        expr: time() - xenveil_last_event_timestamp_seconds{kind="crash"} < 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.guest }} has crashed, as it would after a wrong guess at an address"
      - alert: XenveilGuestRefused
        expr: time() - xenveil_last_event_timestamp_seconds{kind="refusal"} < 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.guest }} was not allowed to start"
      - alert: XenveilModulesMoveLate
        expr: rate(xenveil_events_total{kind="late_move"}[15m]) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The modules of {{ $labels.guest }} keep moving late"
      - alert: XenveilLayerNotInForce
        expr: xenveil_layer_requested > xenveil_layer_active
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.guest }} asks for {{ $labels.layer }}, and runs without it"
      - alert: XenveilGuestUnreadable
        expr: xenveil_guest_readable == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "dom0 cannot tell how {{ $labels.guest }} is protected"
      - alert: XenveilGuestOutdated
        expr: xenveil_guest_outdated == 1
        for: 1d
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.guest }} still runs an earlier kernel"
      - alert: XenveilWatcherDown
        expr: xenveil_watcher_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Nothing reports attacks on the guests of {{ $labels.instance }}"
