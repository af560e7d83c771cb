# Writes each file in FOLDER to OUTPUT as a C++ initialiser: {"name", "text"},
file(GLOB files RELATIVE ${FOLDER} ${FOLDER}/*)
set(rows "")
foreach(name IN LISTS files)
  file(READ ${FOLDER}/${name} text)
  string(APPEND rows "KernelFile{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${rows}")
