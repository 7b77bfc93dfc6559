# Adds the JPEG decoder to _native. FEEDLINE_JPEG says where libjpeg-turbo comes from:
#   ON        the installed one, if there is one
#   REQUIRED  the installed one, which must have jpegint.h, as our entropy decoder needs it
#   BUNDLED   built from its source, and linked statically
#   OFF       nowhere: Pillow decodes JPEG
set(FEEDLINE_JPEG ON CACHE STRING "ON, REQUIRED, BUNDLED or OFF")
set(FEEDLINE_JPEG_ARCHIVE "https://github.com/libjpeg-turbo/libjpeg-turbo/archive/3.1.3.tar.gz"
  CACHE STRING "The URL or path of the source for BUNDLED")

if(FEEDLINE_JPEG STREQUAL "BUNDLED")
  set(home ${CMAKE_BINARY_DIR}/libjpeg-turbo)
  if(MSVC)
    set(jpeg_library ${home}/lib/jpeg-static.lib)
  else()
    set(jpeg_library ${home}/lib/libjpeg.a)
  endif()
  include(ExternalProject)
  ExternalProject_Add(libjpeg-turbo
    URL ${FEEDLINE_JPEG_ARCHIVE}
    URL_HASH SHA256=3a13a5ba767dc8264bc40b185e41368a80d5d5f945944d1dbaa4b2fb0099f4e5
    SOURCE_DIR ${home}/source
    BUILD_BYPRODUCTS ${jpeg_library}
    CMAKE_ARGS
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX=${home} -DCMAKE_INSTALL_LIBDIR=lib
      -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_POSITION_INDEPENDENT_CODE=ON
      -DCMAKE_OSX_ARCHITECTURES=${CMAKE_OSX_ARCHITECTURES}
      -DCMAKE_OSX_DEPLOYMENT_TARGET=${CMAKE_OSX_DEPLOYMENT_TARGET}
      -DENABLE_SHARED=OFF -DREQUIRE_SIMD=ON -DWITH_CRT_DLL=ON
      -DWITH_TESTS=OFF -DWITH_TOOLS=OFF -DWITH_TURBOJPEG=OFF)
  add_dependencies(_native libjpeg-turbo)
  # The library does not install jpegint.h.
  target_include_directories(_native SYSTEM PRIVATE ${home}/include ${home}/source/src)
  if(LINUX)
    # Otherwise its functions would yield to those of any libjpeg that the process has loaded.
    target_link_options(_native PRIVATE LINKER:--exclude-libs,libjpeg.a)
  endif()
elseif(FEEDLINE_JPEG)
  find_package(JPEG)
  if(JPEG_FOUND)
    include(CheckCXXSymbolExists)
    include(CheckIncludeFiles)
    set(CMAKE_REQUIRED_INCLUDES ${JPEG_INCLUDE_DIRS})
    set(CMAKE_REQUIRED_LIBRARIES ${JPEG_LIBRARIES})
    check_cxx_symbol_exists(jpeg_crop_scanline "cstdio;jpeglib.h" JPEG_IS_TURBO)
    check_include_files("cstdio;jpeglib.h;jpegint.h" JPEG_HAS_INTERNALS LANGUAGE CXX)
  endif()
  if(FEEDLINE_JPEG STREQUAL "REQUIRED" AND NOT (JPEG_IS_TURBO AND JPEG_HAS_INTERNALS))
    message(FATAL_ERROR "libjpeg-turbo's headers, with jpegint.h, were not found. "
      "Install them (libjpeg62-turbo-dev on Debian), or set FEEDLINE_JPEG=BUNDLED")
  endif()
  if(JPEG_IS_TURBO)
    set(jpeg_library JPEG::JPEG)
    set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endif()

if(jpeg_library)
  target_sources(_native PRIVATE native/vision/jpeg.cpp native/vision/huffman.cpp)
  target_link_libraries(_native PRIVATE ${jpeg_library})
else()
  message(WARNING "Building without libjpeg-turbo: Pillow will decode JPEG, more slowly")
  target_sources(_native PRIVATE native/vision/no_jpeg.cpp)
endif()
