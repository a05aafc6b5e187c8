/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * xenveil in libxl.  The settings are "xenveil.KEY=VALUE" strings in
 * b_info->extra: a new IDL field would change the size of libxl's structures,
 * and break a libvirt that was built against stock libxl.
 */

#ifndef LIBXL_XENVEIL_H
#define LIBXL_XENVEIL_H

#include "xenveil/host-policy.h"
#include "xenveil/obstacles.h"

/* The name of the layout record among a domain's userdata. */
#define LIBXL__XENVEIL_LAYOUT "xenveil-layout"

/* The same for the id of the build whose modules the guest has mounted. */
#define LIBXL__XENVEIL_BUILD        "xenveil-build"
#define LIBXL__XENVEIL_MAX_BUILD_ID 256

/* The type is in the mandatory range, so stock libxl refuses the stream. */
#define REC_TYPE_XENVEIL 0x78760001U

struct xc_dom_image;

/* libxl_xenveil_config.c */

/* Skips faulty settings: libxl__xenveil_check() is what refuses them. */
_hidden struct xenveil_settings libxl__xenveil_settings_of(
    const libxl_domain_build_info *info);

/* Applies the policy.  Can this host then give the guest what it asks for? */
_hidden int libxl__xenveil_check(libxl__gc *gc,
                                 libxl__domain_create_state *dcs);
_hidden int libxl__xenveil_check_soft_reset(libxl__gc *gc, uint32_t domid,
                                            libxl_domain_config *config);

/* libxl_xenveil_policy.c */

_hidden void libxl__xenveil_give_defaults(libxl__gc *gc,
                                          libxl_domain_build_info *info,
                                          const struct xenveil_policy *policy,
                                          bool boots);
/* For what comes before libxl__xenveil_check(), which refuses a bad policy. */
_hidden void libxl__xenveil_expect_defaults(libxl__gc *gc, const char *name,
                                            libxl_domain_build_info *info,
                                            bool boots);
/* What today's defaults would add to the memory that the guest needs. */
_hidden uint64_t libxl__xenveil_policy_memkb(libxl__gc *gc,
                                             const libxl_domain_config *config);

/* libxl_xenveil_refusal.c */

_hidden void libxl__xenveil_report_refusal(libxl__gc *gc,
                                           const libxl_domain_config *config,
                                           const char *reason);
_hidden void libxl__xenveil_failed(libxl__gc *gc,
                                   const libxl__domain_create_state *dcs);

/* libxl_xenveil_require.c */

/* This must be called before libxl__xenveil_parse_image(). */
_hidden int libxl__xenveil_check_build(libxl__gc *gc, uint32_t domid,
                                       const libxl_domain_build_info *info,
                                       const libxl__domain_build_state *state,
                                       struct xc_dom_image *dom);

/* libxl_xenveil_build.c */

/* What the host must have free, besides what a plain guest needs. */
_hidden uint64_t libxl__xenveil_need_memkb(const libxl_domain_build_info *info);
_hidden int libxl__xenveil_enable(libxl__gc *gc, uint32_t domid,
                                  const libxl_domain_build_info *info);
_hidden int libxl__xenveil_parse_image(libxl__gc *gc, uint32_t domid,
                                       const libxl_domain_build_info *info,
                                       struct xc_dom_image *dom);
_hidden int libxl__xenveil_load_kernel(libxl__gc *gc, uint32_t domid,
                                       const libxl_domain_build_info *info,
                                       struct xc_dom_image *dom);

/* libxl_xenveil_newest.c */

_hidden bool libxl__xenveil_has_newest_disk(const libxl_domain_config *config);
/* Does this host have the build with that id? */
_hidden int libxl__xenveil_check_installed(libxl__gc *gc, uint32_t domid,
                                           const void *saved, size_t size);

/* Both replace the paths in @config that stand for the newest build. */
_hidden int libxl__xenveil_pin_newest(libxl__gc *gc, uint32_t domid,
                                      libxl_domain_config *config);
/* The saved id is untrusted, and needs no NUL at its end. */
_hidden int libxl__xenveil_pin_saved(libxl__gc *gc, uint32_t domid,
                                     libxl_domain_config *config,
                                     const void *saved, size_t size);

/* libxl_xenveil_layout.c */

_hidden int libxl__xenveil_store_layout(libxl__gc *gc, uint32_t domid,
                                        const libxl_domain_build_info *info,
                                        const void *record, int size);
_hidden void libxl__xenveil_renamed(libxl__gc *gc, uint32_t domid,
                                    const char *former);

/* The text is untrusted, and needs no NUL at its end. */
_hidden bool libxl__xenveil_is_json(const void *text, size_t size);
_hidden bool libxl__xenveil_is_shuffled(libxl__gc *gc, const void *record,
                                        int size);

/* libxl_xenveil_stream.c */

_hidden int libxl__xenveil_begin_save(libxl__gc *gc,
                                      const libxl__domain_save_state *dss);

/* *length is 0 for a guest that has no protection.  The caller frees *body. */
_hidden int libxl__xenveil_save(libxl__gc *gc, uint32_t domid, void **body,
                                uint32_t *length);
_hidden int libxl__xenveil_restore(libxl__gc *gc,
                                   libxl__domain_create_state *dcs,
                                   const void *body, uint32_t length);

/* Did the stream bring all that the config asks for? */
_hidden int libxl__xenveil_end_restore(libxl__gc *gc,
                                       const libxl__domain_create_state *dcs);

#endif /* LIBXL_XENVEIL_H */
