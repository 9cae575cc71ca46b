{{- if .Values.restore.enabled }}
{{- $name := include "pombal.name" . }}
{{- $hasClaim := not (or .Values.restore.fromBucket .Values.backup.url) }}
# Under the name that the StatefulSet will look for.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data-{{ $name }}-0
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  {{- include "pombal.claimSpec" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-restore
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "pombal.podLabels" (list . "restore") | nindent 8 }}
    spec:
      {{- include "pombal.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - args:
            - restore
            - {{ ternary "--from-bucket" (.Values.backup.url | default "/backups") (not (empty .Values.restore.fromBucket)) | quote }}
            {{- with .Values.restore.backup }}
            - {{ printf "--backup=%s" . | quote }}
            {{- end }}
            {{- range $number, $claim := .Values.restore.erasureClaims }}
            - --erasures=/former/{{ $number }}/data
            {{- end }}
          {{- include "pombal.tool" . | nindent 10 }}
            - { name: data, mountPath: /var/lib/pombal }
            {{- if $hasClaim }}
            - { name: backups, mountPath: /backups, readOnly: true }
            {{- end }}
            {{- range $number, $claim := .Values.restore.erasureClaims }}
            - { name: former-{{ $number }}, mountPath: /former/{{ $number }}, readOnly: true }
            {{- end }}
      volumes:
        {{- include "pombal.volumes" . | nindent 8 }}
        - name: data
          persistentVolumeClaim: { claimName: data-{{ $name }}-0 }
        {{- if $hasClaim }}
        - name: backups
          persistentVolumeClaim: { claimName: {{ .Values.backup.existingClaim | quote }} }
        {{- end }}
        {{- range $number, $claim := .Values.restore.erasureClaims }}
        - name: former-{{ $number }}
          persistentVolumeClaim: { claimName: {{ quote $claim }} }
        {{- end }}
{{- end }}
