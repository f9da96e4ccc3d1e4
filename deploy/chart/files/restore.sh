# Applies $FILE, or else the newest backup in $FOLDER. It deletes no model.
backups=$(find . -mindepth 2 -maxdepth 2 -name 'models-*.yaml' 2> /dev/null | cut -c 3- | LC_ALL=C sort)
printf 'The volume has these backups:\n%s\n' "${backups:-none}"
for backup in $backups; do
  case $backup in "$FOLDER"/*) newest=$backup ;; esac
done
file=${FILE:-${newest:-}}
if [ ! -f "$file" ]; then
  echo "There is no backup ${file:-in $FOLDER}. Set FILE to one of those above." >&2
  exit 1
fi
echo "Restoring $file."
exec triton-mesh apply --file="$file"
