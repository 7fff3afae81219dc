# Build from the 'make dist' tarball: rpmbuild -tb Regent-VERSION.tar.gz
# For a system that lacks some of the manager's modules, see docs/service.md.
%{!?perl_vendorlib: %global perl_vendorlib /usr/share/perl5/vendor_perl}

Name:          regent
Version:       0.1.0
Release:       1%{?dist}
Summary:       Primary failover and online switch for MySQL and MariaDB
License:       GPL-1.0-or-later OR Artistic-1.0-Perl
Source0:       Regent-%{version}.tar.gz
BuildArch:     noarch
AutoReq:       no
Requires:      regent-node = %{version}-%{release}, openssh-clients, zstd
Requires:      perl(Class::Tiny), perl(Config::Tiny), perl(Cpanel::JSON::XS) >= 4.03, perl(DBD::mysql) >= 4.046
Requires:      perl(DBI), perl(Future) >= 0.44, perl(Future::AsyncAwait) >= 0.47, perl(IO::Async) >= 0.76
Requires:      perl(IO::Async::SSL), perl(List::UtilsBy), perl(Log::Dispatch), perl(Mojolicious) >= 9.27
Requires:      perl(Net::Async::HTTP), perl(Net::OpenSSH), perl(Path::Tiny), perl(Socket) >= 2.026
Requires:      perl(Text::Levenshtein)
Requires(post): systemd

%description
Regent keeps one writable primary in a replication cluster. It reads MHA's config
files, and needs nothing installed on the database hosts.

%package node
Summary:  Relay log and binlog tools for hosts that Regent manages
AutoReq:  no
Requires: perl >= 4:5.26

%description node
Optional on database hosts: purges relay logs from cron, and saves binlogs by hand.

%package mha
Summary:   MHA's manager commands, carried out by Regent
AutoReq:   no
Requires:  regent = %{version}-%{release}, regent-mha-node = %{version}-%{release}
Provides:  mha4mysql-manager = 0.59
Obsoletes: mha4mysql-manager < 0.59

%description mha
The masterha_* commands, and the modules that hooks load.

%package mha-node
Summary:   MHA's node commands, carried out by Regent
AutoReq:   no
Requires:  regent-node = %{version}-%{release}
Provides:  mha4mysql-node = 0.59
Obsoletes: mha4mysql-node < 0.59

%description mha-node
purge_relay_logs and save_binary_logs.

%prep
%setup -q -n Regent-%{version}

%install
sh packaging/stage staged %{perl_vendorlib}
install -D -m 644 packaging/regent.service staged/regent/usr/lib/systemd/system/regent.service
mkdir -p %{buildroot}
for package in regent regent-node regent-mha regent-mha-node; do
    (cd staged/$package && find . -type f) | sed 's|^\.||; s|\.1$|.1*|' > $package.files
    cp -R staged/$package/. %{buildroot}
done

%post
systemd-sysusers /usr/lib/sysusers.d/regent.conf

%preun
[ "$1" != 0 ] || systemctl --no-reload disable --now regent.service || :

%files -f regent.files
%dir /etc/regent
%dir /etc/regent/clusters

%files node -f regent-node.files
%license LICENSE

%files mha -f regent-mha.files

%files mha-node -f regent-mha-node.files
