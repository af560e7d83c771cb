# Writes each of FILES, which are relative to ROOT, to OUTPUT as a C++ initialiser: {"name", "text"},
set(rows "")
foreach(name IN LISTS FILES)
  file(READ ${ROOT}/${name} text)
  string(APPEND rows "KernelFile{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${rows}")
