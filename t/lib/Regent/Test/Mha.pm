package Regent::Test::Mha;

use v5.26;
use warnings;
use experimental 'signatures';

# MHA itself, as a peer to compare with: Debian's packages, unpacked into the software cache, not installed.

use Regent::Test::Software;
use Regent::Test::Util 'run_or_die';

sub home () {
    my $home = Regent::Test::Software::cache()->child('mha');
    return $home if -x "$home/usr/bin/masterha_manager";
    $home->mkpath;
    run_or_die(
        'sh',
        '-c',
        'cd "$1" && apt-get download mha4mysql-manager mha4mysql-node libparallel-forkmanager-perl libmoo-perl libclass-method-modifiers-perl'
            . ' librole-tiny-perl libsub-quote-perl libimport-into-perl && for deb in *.deb; do dpkg-deb -x "$deb" .; done',
        'sh',
        $home
    );

    # As packaged, it dies of this warning on current Perl.
    $home->child('usr/share/perl5/MHA/NodeUtil.pm')
        ->edit_raw(sub { s/^(use warnings.*)/$1 no warnings 'redundant';/m });
    return $home;
}

# Sandbox options under which MHA works: its accounts, and its node commands and a client on each host.
sub sandbox_options (%options) {
    my $client = Regent::Test::Software->find('8.0')->base . '/bin';
    return (
        software      => '8.0',
        password      => 'secret',
        repl_password => 'replsecret',
        %options,
        options => {
            default_authentication_plugin => 'mysql_native_password',
            super_read_only               => undef,
            read_only                     => 1,
            ($options{options} // {})->%*
        },
        host_env => "PATH=${\ home()}/usr/bin:$client:/usr/bin:/bin PERL5LIB=${\ home()}/usr/share/perl5",
    );
}

sub prepare ($box) {
    for my $database ($box->databases) {
        $database->local_sql('GRANT ALL ON *.* TO regent');
        $box->sections->{ $database->name }{master_binlog_dir} = $database->datadir;
    }
    return $box->write_config(
        ssh             => undef,
        failure_timeout => undef,
        switch_timeout  => undef,
        ping_interval   => 1,
        repl_password   => $box->repl_password
    );
}

sub command ($box, $name, @arguments) {
    my $options = ref $arguments[-1] eq 'HASH' ? pop @arguments : {};
    return $box->command(home() . "/usr/bin/$name",
        @arguments,
        { %$options, env => { PATH => home() . "/usr/bin:$ENV{PATH}", PERL5LIB => home() . '/usr/share/perl5' } });
}

1;
