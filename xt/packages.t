#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Builds every kind of package from what is committed, installs it, and fails over with it. It needs root, and
# debhelper, lintian, rpm, systemd and make. It installs the Debian packages on this machine, and purges them again.

use lib 't/lib';
use Path::Tiny qw(path tempdir);
use Test::More;
use Regent::Test;
use Regent::Test::Util qw(checkout program run_or_die);

needs('root, debhelper, lintian, rpm and systemd',
    $> == 0 && !grep { !program($_) } qw(dh lintian rpmbuild systemd-analyze));
delete $ENV{PERL5LIB};
my $top = tempdir(DIR => '/var/tmp');

sub in ($directory, $script) { return run_or_die('sh', '-ec', "cd '$directory'; $script") }

sub clone ($name) {
    run_or_die(qw(git clone --quiet), checkout, "$top/$name");
    return "$top/$name";
}

sub fails_over ($bin, %env) {
    my $box = sandbox();
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->command(
        "$bin/regent", 'monitor', '--conf', $box->config, '--listen',
        my $address = '127.0.0.1:' . Regent::Test::Util::free_port(),
        { env => \%env }
    );
    $monitor->await_output(qr/watching/);
    $box->await_memory;
    like run_or_die($^X, '-MHTTP::Tiny', '-e',
        "print HTTP::Tiny->new(no_proxy => '127.0.0.1')->get('http://$address/')->{content}"),
        qr/regent\.js/, 'the page is installed';
    $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
    insert_rows($primary, 5)->crash;
    $box->await_operation('failover');
    is_intact($box, primaries => [$winner], replicas => [$other], rows => 5);
    is $box->command("$bin/masterha_check_status", '--conf', $box->config, { env => \%env })->exit_code, 2,
        q{MHA's commands run};
    return $monitor->stop;
}

my $source = clone('source');
in($source, 'perl Makefile.PL && make manifest && make dist && tar xzf Regent-*.tar.gz -C ..');
my ($tarball) = glob "$source/Regent-*.tar.gz";
for my $directory (clone('git'), glob "$top/Regent-*") {
    subtest 'make install from ' . path($directory)->basename => sub {
        in($directory, "perl Makefile.PL INSTALL_BASE=$directory.installed && make && make install");
        fails_over("$directory.installed/bin", PERL5LIB => "$directory.installed/lib/perl5");
    };
}

my %files;
subtest 'Debian' => sub {
    in(clone('deb'), 'dpkg-buildpackage --no-sign -b');
    my $lintian = in($top, 'lintian --allow-root --fail-on none *.changes');
    unlike $lintian, qr/^E:/m, 'lintian finds no error';
    note $lintian;
    $files{deb}{ path($_)->basename =~ s/_.*//r } =
        [in($top, "dpkg-deb --fsys-tarfile $_ | tar t") =~ /^\.(.*[^\/\n])$/mg]
        for glob "$top/*.deb";

    in($top, 'dpkg --install *.deb');
    my $passed = eval {
        ok scalar getpwnam('regent'), 'the system user exists';
        is in('/', 'systemd-analyze verify /lib/systemd/system/regent.service'), '', 'systemd accepts the unit';
        fails_over('/usr/bin');
    };
    diag $@ if !ok $passed, 'the installed packages work';
    in($top, 'dpkg --purge regent-mha regent-mha-node regent regent-node');
};

subtest 'RPM' => sub {
    in($top, "rpmbuild --define '_topdir $top/rpm' -tb $tarball");
    $files{rpm}{ path($_)->basename =~ s/-\d.*//r } = [split /\n/, in($top, "rpm -qlp $_")]
        for glob "$top/rpm/RPMS/noarch/*.rpm";

    # Each system has its own places for modules, units and licences.
    my $comparable = sub ($packages) {
        +{
            map {
                $_ => [
                    sort map { s{/vendor_perl|\A/usr(?=/lib/systemd)|\.gz\z}{}gr }
                    grep     { !m{copyright|changelog|/licenses/|\A/etc/} } $packages->{$_}->@*
                ]
            } keys %$packages
        };
    };
    is scalar(keys $files{rpm}->%*), 4, 'four packages';
    is_deeply $comparable->($files{rpm}), $comparable->($files{deb}), 'with the same files';
};

done_testing;
