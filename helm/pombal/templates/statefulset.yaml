apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  replicas: {{ ternary 0 .Values.replicas (or .Values.restore.enabled .Values.recover.enabled) }}
  serviceName: {{ include "pombal.name" . }}-peers
  # No member is ready without a quorum, so they cannot be started one after another.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Retain, whenScaled: Retain }
  selector:
    matchLabels:
      {{- include "pombal.members" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "pombal.members" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/settings" (include "pombal.settings" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "pombal.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 45
      affinity: {{ toJson .Values.affinity }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      topologySpreadConstraints:
        {{- range $key, $rule := dict "kubernetes.io/hostname" .Values.spread.hosts "topology.kubernetes.io/zone" .Values.spread.zones }}
        - topologyKey: {{ $key }}
          whenUnsatisfiable: {{ $rule }}
          maxSkew: 1
          {{- if eq $rule "DoNotSchedule" }}
          # The most members there can be. Without it, members would share hosts wherever there are too few.
          minDomains: 5
          {{- end }}
          labelSelector:
            matchLabels:
              {{- include "pombal.members" $ | nindent 14 }}
        {{- end }}
      containers:
        - args: [serve]
          ports:
            - { name: api, containerPort: 8080 }
            - { name: peers, containerPort: 7400 }
            - { name: admin, containerPort: 7401 }
          # Opening a large folder can take minutes. Only readiness depends on the other members.
          startupProbe: { httpGet: { path: /healthz, port: admin }, periodSeconds: 2, failureThreshold: 450 }
          livenessProbe: { httpGet: { path: /healthz, port: admin }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: admin }, periodSeconds: 3, timeoutSeconds: 2 }
          # So that proxies have dropped the pod before it closes its port.
          lifecycle: { preStop: { sleep: { seconds: 5 } } }
          resources: {{ toJson .Values.resources }}
          {{- include "pombal.container" (list . "$(POD_NAME)") | nindent 10 }}
            - { name: data, mountPath: /var/lib/pombal }
            {{- if include "pombal.endsTls" . }}
            - { name: tls, mountPath: /etc/pombal/tls, readOnly: true }
            {{- end }}
      volumes:
        {{- include "pombal.volumes" . | nindent 8 }}
        {{- if include "pombal.endsTls" . }}
        - name: tls
          secret: { secretName: {{ include "pombal.tlsSecret" . | quote }}, defaultMode: 288 }
        {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        {{- include "pombal.claimSpec" . | nindent 8 }}
