from sidecar.base.tls import TlsFiles


def issue(authority, folder, name="mesh.test", *more):
    """Writes a new certificate for `name`, over any that is there."""
    folder.mkdir(parents=True, exist_ok=True)
    files = TlsFiles(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
    certificate = authority.issue_cert(name, *more)
    authority.cert_pem.write_to_path(files.ca)
    certificate.cert_chain_pems[0].write_to_path(files.cert)
    certificate.private_key_pem.write_to_path(files.key)
    return files
