# Writes an export into $FOLDER, and keeps the last $KEEP that differ.
umask 007
mkdir -p "$FOLDER"
cd "$FOLDER"
backups() { find . -maxdepth 1 -name 'models-*.yaml' | cut -c 3- | LC_ALL=C sort -r; }
owners() { grep -c '^kind: Owner$' "$1" || true; }
models() { echo $(($(grep -c '^name: ' "$1" || true) - $(owners "$1"))); }
find . -maxdepth 1 -name '.partial-*' -mmin +60 -delete  # A pod that is killed leaves one.
partial=$(mktemp .partial-XXXXXX)
trap 'rm -f "$partial"' EXIT
triton-mesh export > "$partial"

newest=$(backups | head -n 1)
if [ "$(models "$partial")" = 0 ] && [ -n "$newest" ] && [ "$(models "$newest")" != 0 ]; then
  echo "The mesh has no models, so nothing is written."
  echo "It had some in $FOLDER/$newest. Restore that, or remove the backups if none is wanted." >&2
  exit 1
elif ! grep -q '^name: ' "$partial"; then
  echo "The mesh has no models and no owners, so nothing is written."
  test -z "$newest"
  exit
elif [ -n "$newest" ] && cmp -s "$partial" "$newest"; then
  echo "Nothing has changed since $FOLDER/$newest."
else
  newest=models-$(date -u +%Y%m%dT%H%M%SZ).yaml
  chmod g+r "$partial" || true  # Some network file systems have no modes.
  sync "$partial"
  mv "$partial" "$newest"
  sync .
  echo "Wrote $(models "$newest") models and $(owners "$newest") owners to $FOLDER/$newest."
fi
backups | grep -vxF "$newest" | tail -n "+$KEEP" | xargs -r rm --
echo "The backups are:"
backups | sed "s|^|$FOLDER/|"
