package Regent::Test::Software;

use v5.26;
use warnings;
use experimental 'signatures';

# The database servers that are installed, by name: mariadb, 5.7, 8.0, 8.4, 9; and from tools/setup-extra,
# 9.7, mariadb-10.5 and mariadb-11.8. REGENT_MARIADB names one of the last two to stand in for the system's MariaDB.

use Fcntl 'LOCK_EX';
use List::Util 'first';
use Path::Tiny 'path';
use Regent::Test::Util qw(program run_or_die);

use Class::Tiny qw(name server base is_unpacked);

sub cache () { return path($ENV{REGENT_SOFTWARE} // ($ENV{XDG_CACHE_HOME} // "$ENV{HOME}/.cache") . '/regent') }

sub find ($class, $name) {
    $name = $ENV{REGENT_MARIADB} if $name eq 'mariadb' && $ENV{REGENT_MARIADB};
    return $class->_unpacked($name, $name,         'mariadbd') if $name =~ /\Amariadb-/;
    return $class->_unpacked($name, "mysql-$name", 'mysqld')   if $name eq '9.7';
    my $server = $name eq 'mariadb' ? program('mariadbd') : first { -x }
        map { "$_/bin/mysqld" } cache()->is_dir ? cache()->children(qr/\Amysql-\Q$name\E\b/) : ();
    return $server && $class->new(name => $name, server => $server, base => path($server)->parent(2));
}

sub _unpacked ($class, $name, $directory, $program) {
    my $base = cache()->child($directory, 'root/usr');
    return if !cache()->child($directory, 'complete')->exists;
    return $class->new(name => $name, server => "$base/sbin/$program", base => $base, is_unpacked => 1);
}

sub is_mariadb ($self) { return scalar $self->name =~ /\Amariadb/ }
sub is_modern  ($self) { return !$self->is_mariadb && $self->name >= 8 }

# MariaDB 11 has the old names only in a package of their own.
sub tool ($self, $name) {
    return program($name)                                  if $self->name eq 'mariadb';
    $name =~ s/\Amysql(.*)/$1 ? "mariadb-$1" : 'mariadb'/e if $self->is_mariadb;
    return $self->base . "/bin/$name";
}

# Small enough for dozens to run at once.
sub options ($self) {
    my $messages = first { -e "$_/english/errmsg.sys" } map { $self->base . "/$_" } qw(share/mysql share);
    my $plugins  = $self->base . ($self->is_unpacked ? '/lib/mysql/plugin' : '/lib/plugin');
    return (
        $> == 0 ? (user => 'root') : (),
        innodb_buffer_pool_size => '32M',
        innodb_use_native_aio   => 0,
        innodb_read_io_threads  => 1,
        innodb_write_io_threads => 1,
        $self->name eq 'mariadb' ? () : (basedir => $self->base, plugin_dir => $plugins),
        $self->is_mariadb ? (innodb_log_file_size => '16M', key_buffer_size => '1M', aria_pagecache_buffer_size => '1M')
        : (
            lc_messages_dir => $messages,
            $self->is_unpacked ? (secure_file_priv => 'NULL') : (),
            performance_schema_digests_size         => 200,
            performance_schema_max_thread_instances => 700,
            $self->is_modern
            ? (loose_mysqlx => 'OFF', innodb_redo_log_capacity => '32M', performance_schema_error_size => 0)
            : (innodb_log_file_size => '16M'),
        ),
    );
}

# An initialised data directory to copy. Tests that run together share one.
sub template ($self) {
    state $home =
        $ENV{REGENT_TEMPLATES} ? path($ENV{REGENT_TEMPLATES}) : Path::Tiny->tempdir('regent-templates-XXXXXX');
    $home->mkpath;
    my $template = $home->child($self->name);
    flock my $lock = $home->child($self->name . '.lock')->opena, LOCK_EX;
    return $template if $template->is_dir;

    my %options = ($self->options, datadir => "$template.new");
    my @options = ('--no-defaults', map { "--$_=$options{$_}" } sort keys %options);
    path($options{datadir})->remove_tree({ safe => 0 });
    run_or_die(
        $self->is_mariadb
        ? (
            $self->tool('mariadb-install-db'), @options,
            qw(--auth-root-authentication-method=normal --skip-test-db --skip-name-resolve)
            )
        : ($self->server, @options, '--initialize-insecure')
    );
    unlink "$options{datadir}/auto.cnf";
    rename $options{datadir}, $template or die "rename: $!";
    return $template;
}

# The least that Regent's account needs; docs/servers.md lists the same.
sub grants ($self) {
    return (
        'SELECT, RELOAD, PROCESS, SUPER, EVENT, READ_ONLY ADMIN, BINLOG MONITOR, SLAVE MONITOR ON *.*',
        $self->name =~ /\Amariadb-11/
        ? 'CONNECTION ADMIN, REPLICATION SLAVE ADMIN, REPLICATION MASTER ADMIN, BINLOG ADMIN, BINLOG REPLAY, SET USER ON *.*'
        : ()
    ) if $self->is_mariadb;
    return (
        'SELECT, RELOAD, PROCESS, EVENT, REPLICATION CLIENT, REPLICATION SLAVE, '
            . (
            $self->is_modern
            ? 'REPLICATION_SLAVE_ADMIN, SYSTEM_VARIABLES_ADMIN, CONNECTION_ADMIN, SYSTEM_USER, PERSIST_RO_VARIABLES_ADMIN, BINLOG_ADMIN, '
                . ($self->name > 8.1 ? 'SET_ANY_DEFINER, TRANSACTION_GTID_TAG' : 'SET_USER_ID')
            : 'SUPER'
            )
            . ' ON *.*',
        'INSERT ON mysql.plugin',
    );
}

# Tests are written in the old words.
sub translate ($self, $sql) {
    return $sql if !$self->is_modern;
    $sql        =~ s/SHOW MASTER STATUS/SHOW BINARY LOG STATUS/ if $self->name > 8.1;
    return $sql =~ s/CHANGE MASTER/CHANGE REPLICATION SOURCE/r =~ s/\b(GET_)?MASTER_/($1 \/\/ '') . 'SOURCE_'/ger =~
        s/\b(START|STOP|SHOW|RESET) SLAVE\b/$1 REPLICA/r =~ s/semi_sync_master/semi_sync_source/gr =~
        s/semi_sync_slave/semi_sync_replica/gr =~ s/wait_for_slave_/wait_for_replica_/gr =~ s/no_slave/no_replica/gr;
}

1;
