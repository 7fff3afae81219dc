package Regent::Test::Sandbox;

use v5.26;
use warnings;
use experimental 'signatures';

use Cpanel::JSON::XS qw(decode_json encode_json);
use List::Util 'all';
use Path::Tiny ();
use Scalar::Util 'weaken';
use Regent::Test::Database;
use Regent::Test::Disk;
use Regent::Test::Host;
use Regent::Test::Process;
use Regent::Test::Software;
use Regent::Test::Util qw(run_or_die wait_until);
use Regent::Test::Writer;

use Class::Tiny qw(gtid semisync workers lab disks boots_writable ip port host_env ssh_ip ssh_port ackers),
    {
    software      => 'mariadb',
    size          => 3,
    name          => 'app',
    ssh           => 1,
    options       => sub { {} },
    each          => sub { {} },
    settings      => sub { {} },
    sections      => sub { {} },
    directory     => sub { Path::Tiny->tempdir('regent-XXXXXX') },
    password      => q{a#b=c "d' e\f $g},
    repl_password => q{r#e=p "l' \x},
    };

my @LIVE;

sub BUILD ($self, $) {
    weaken($LIVE[@LIVE] = $self);
    $self->{owner} = $$;
    $SIG{$_} ||= sub { exit 1 }
        for qw(INT TERM HUP);    ## no critic (RequireLocalizedPunctuationVars)
    my $keys = $self->directory->child('keys');
    $keys->mkpath;
    run_or_die(qw(ssh-keygen -q -t ed25519 -N), '', -f => "$keys/$_") for qw(host manager);

    $self->{databases} = [map { $self->_database($_, $keys) } 1 .. $self->size];
    for my $database ($self->databases) {
        $database->install;
        $database->launch;
        $database->host->start_sshd if $self->ssh;
    }
    $self->create_accounts($_->await_start) for $self->databases;

    my ($primary, @replicas) = $self->databases;
    $primary->sql('SET GLOBAL read_only = 0');
    $self->attach($_, $primary) for @replicas;
    $primary->sql('CREATE DATABASE app', 'CREATE TABLE app.writes (id BIGINT PRIMARY KEY, body LONGBLOB)');
    $self->await_replicas($primary, @replicas);
    $self->enable_semisync($primary) if $self->semisync;
    $_->sync for $self->databases;
    $self->write_config;
    return;
}

sub databases ($self) { return $self->{databases}->@* }

sub strangers ($self) { return ($self->{strangers} // [])->@* }

sub database ($self, $id) {
    return (grep { $_ eq $id } $self->databases)[0];
}

# The one writable server, and then the others.
sub roles ($self) {
    my @writable = grep { $_->is_writable } $self->databases;
    die "not one server is writable, but: (@writable)\n" if @writable != 1;
    return ($writable[0], $self->others($writable[0]));
}

sub others ($self, @but) {
    my %is_out = map { $_ => 1 } @but;
    return grep { !$is_out{$_} } $self->databases;
}

# The same config for a manager on a host of its own, which is another directory.
sub config_for ($self, $home) {
    my $config = $self->directory->child($home, $self->name . '.cnf');
    $config->touchpath->spew_raw($self->config->slurp_raw =~ s{^(manager_workdir=.*)/work$}{$1/$home}mr);
    return $config;
}

sub config    ($self) { return $self->directory->child($self->name . '.cnf') }
sub state_dir ($self) { return $self->directory->child('work', $self->name . '.regent') }

sub create_accounts ($self, $database) {
    my $quote = sub ($text) { $database->dbh->quote($text) };
    return $database->local_sql(
        'CREATE USER regent IDENTIFIED BY ' . $quote->($self->password),
        map({ "GRANT $_ TO regent" } $database->software->grants),
        'CREATE USER repl IDENTIFIED BY ' . $quote->($self->repl_password),
        'GRANT REPLICATION SLAVE ON *.* TO repl',
        q{CREATE USER app IDENTIFIED BY 'app'},
        'GRANT ALL ON app.* TO app',
        q{CREATE USER boss IDENTIFIED BY 'app'},
        'GRANT ALL ON *.* TO boss',
    );
}

# %more: further CHANGE MASTER options, as SQL; position; channel.
sub attach ($self, $replica, $source, %more) {
    my $is_maria = $replica->software->is_mariadb;
    my $position = delete $more{position} // $source->binlog_position;
    my $channel  = delete $more{channel};
    my %options  = (
        MASTER_HOST          => "'${\ $source->ip}'",
        MASTER_PORT          => $source->port,
        MASTER_USER          => q{'repl'},
        MASTER_CONNECT_RETRY => 1,
        MASTER_PASSWORD      => $replica->dbh->quote($self->repl_password),
        $replica->software->is_modern ? (GET_MASTER_PUBLIC_KEY => 1, MASTER_SSL => 0) : (),
        $self->gtid
        ? ($is_maria ? (MASTER_USE_GTID => 'slave_pos') : (MASTER_AUTO_POSITION => 1))
        : (MASTER_LOG_FILE => "'$position->{file}'", MASTER_LOG_POS => $position->{pos}),
        %more,
    );
    my ($before, $after) = !$channel ? ('', '') : $is_maria ? ("'$channel'", '') : ('', "FOR CHANNEL '$channel'");
    $replica->sql("CHANGE MASTER $before TO " . join(', ', map { "$_ = $options{$_}" } sort keys %options) . " $after",
        "START SLAVE $before $after");
    return wait_until "$replica follows $source", sub { $replica->follows($source, $channel) };
}

# A running, empty server that is not in Regent's config.
sub add_stranger ($self) {
    my $number   = $self->size + 1 + ($self->{strangers} //= [])->@*;
    my $stranger = $self->_database($number, $self->directory->child('keys'));
    push $self->{strangers}->@*, $stranger;
    $stranger->install->start;
    return $self->create_accounts($stranger);
}

# Empties a server, and fills it from a dump of the primary.
sub rebuild ($self, $replica, $primary) {
    $replica->crash;
    $replica->install->start;
    $self->create_accounts($replica);
    return $self->_load_dump($replica, $primary);
}

# The same without a restart, for a server that is well enough to forget its past.
sub refill ($self, $replica, $primary) {
    $replica->sql('SET GLOBAL rpl_semi_sync_master_enabled = 0') if $self->semisync;
    $replica->sql('SET GLOBAL tx_read_only = 0')                 if $replica->software->is_mariadb;
    $replica->sql('STOP SLAVE', 'RESET SLAVE ALL')->reset_binlog;
    return $self->_load_dump($replica, $primary);
}

# `infra` is where ping_type=INSERT writes.
sub _load_dump ($self, $replica, $primary) {
    my ($software, $dump) = ($primary->software, $self->directory->child('dump.sql'));
    my @schemas = grep { /\A(?:app|infra)\z/ } $primary->column('SHOW DATABASES');
    run_or_die(
        $software->tool('mysqldump'),          '--no-defaults',
        '-uroot',                              '--socket=' . $primary->socket,
        '--single-transaction',                '--master-data=2',
        $software->is_mariadb ? '--gtid' : (), "--result-file=$dump",
        '--add-drop-database',                 '--databases',
        @schemas
    );
    my $text = $dump->slurp_raw;

    # Clients stay out meanwhile; root gets past read_only.
    $replica->sql('SET GLOBAL read_only = 1', $software->is_mariadb ? () : 'SET GLOBAL super_read_only = 0');
    run_or_die(
        $software->tool('mysql'),
        '--no-defaults', '-uroot',
        '--socket=' . $replica->socket,
        '--init-command=SET sql_log_bin = 0',
        "--execute=source $dump"
    );
    $replica->sql($text =~ /(SET GLOBAL gtid_slave_pos='.*')/,
        'SET GLOBAL ' . ($software->is_mariadb ? '' : 'super_') . 'read_only = 1');
    my ($file, $pos) = $text =~ /_LOG_FILE='(.*?)', \w+_LOG_POS=(\d+)/;
    return $self->attach($replica, $primary, position => { file => $file, pos => $pos });
}

sub enable_semisync ($self, $primary) {
    $primary->sql('SET GLOBAL rpl_semi_sync_master_enabled = 1');
    $primary->sql('SET GLOBAL rpl_semi_sync_master_wait_for_slave_count = ' . $self->semisync) if $self->semisync > 1;
    return wait_until 'the ackers are attached', sub {
        $primary->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_master_clients'}) == ($self->ackers // $self->size - 1);
    };
}

sub await_replicas ($self, $primary, @replicas) {
    my $are_level = sub {
        all { $_->follows($primary) && $_->has_reached($primary) } @replicas;
    };
    return eval { wait_until "@replicas have caught up with $primary", $are_level } // die $@,
        map { encode_json($_ // {}) . "\n" } $primary->binlog_position, map { $_->replication } @replicas;
}

sub write_config ($self, %settings) {
    my $directory = $self->directory;
    $self->settings({ $self->settings->%*, %settings });
    my %default = (
        user            => 'regent',
        password        => $self->password,
        manager_workdir => "$directory/work",
        ssh             => $self->ssh,
        ping_interval   => 0.2,
        failure_timeout => 3,
        switch_timeout  => 20,
        ssh_options     => "-F /dev/null -i $directory/keys/manager -o UserKnownHostsFile=$directory/keys/known",
        $self->settings->%*,
    );
    my $lines = sub (%values) {
        map { "$_=$values{$_}\n" } grep { defined $values{$_} } sort keys %values;
    };
    $self->config->spew_raw(
        "[server default]\n",
        $lines->(%default),
        map({ (
                "\n[${\ $_->name}]\n",
                $lines->(
                    hostname       => $_->ip,
                    port           => $_->port,
                    ssh_port       => $_->host->ssh_port,
                    remote_workdir => $_->directory,
                    ($self->sections->{ $_->name } // {})->%*
                )
        ) } $self->databases),
        map { ("\n[$_]\n", $lines->($self->sections->{$_}->%*)) } grep { /\Abinlog/ } keys $self->sections->%*
    );
    return $self;
}

# Starts a program from bin/. A last argument that is a hash holds options for Regent::Test::Process.
sub command ($self, @command) {
    my %options = ref $command[-1] eq 'HASH' ? (pop @command)->%* : ();
    my $process = Regent::Test::Process->start(
        $self->directory, \@command,
        prefix => $self->lab && $self->lab->manager->prefix,
        %options
    );
    $self->{commands} = [$process, grep { $_->is_running } ($self->{commands} // [])->@*];
    return $process;
}

sub start_regent ($self, $verb, @arguments) {
    return $self->command('regent', $verb, '--conf', $self->config, @arguments);
}
sub regent ($self, @arguments) { return $self->start_regent(@arguments)->finish }

# Returns once the monitor watches a primary and knows what it can know of the hosts.
sub monitor ($self, %options) {
    my $monitor = $self->start_regent('monitor', ($options{flags} // [])->@*, \%options)->await_output(qr/watching/);
    $self->await_memory;
    return $monitor;
}

sub memory ($self) { return decode_json($self->state_dir->child('state.json')->slurp_raw) }

sub await_memory ($self) {
    my @hosts = grep { $_->pid && $_->host->sshd_pid } $self->databases;
    return wait_until 'the monitor knows the processes', sub {
        my $memory = $self->memory;
        all { ($memory->{processes}{$_}{pid} // 0) == $_->pid } grep { $memory->{servers}{$_} } @hosts;
    };
}

sub history ($self, $kind = undef) {
    my @records = map { decode_json($_->slurp_raw) } sort $self->state_dir->children(qr/\Ahistory-.*json\z/);
    return grep { !$kind || $_->{kind} eq $kind } @records;
}

sub await_operation ($self, $kind, $number = 1) {
    my $has_ended = sub { ($self->history($kind))[$number - 1] };
    return eval { wait_until "$kind number $number has ended", $has_ended } // die $@, $self->logs;
}

sub logs ($self) {
    return
        map { $_->slurp } sort { $a->stat->mtime <=> $b->stat->mtime } $self->directory->children(qr/\Acommand.*err\z/);
}

sub writer ($self, $count = 2, %options) {
    return Regent::Test::Writer->start($self->directory, [([$self->databases]) x $count], %options);
}

# A client for each server, so that two writers cannot go unnoticed.
sub writers_everywhere ($self, %options) {
    return Regent::Test::Writer->start($self->directory, [map { [$_] } $self->databases], retry => 0.02, %options);
}

# A hook that records its arguments, a line for each call, and then runs $shell.
sub hook ($self, $name, $shell = '') {
    my $script = $self->directory->child($name);
    $script->spew(
        qq{#!/bin/sh\nprintf '%s\\n' "\$(printf '%s\\037' $name "\$@" | tr '\\n' ' ')" >> '${\ $self->directory}/hooks.log'\n$shell\n}
    );
    $script->chmod(oct 755);
    return ($name => "$script");
}

sub hook_calls ($self) {
    return map { [split /\037/] } $self->directory->child('hooks.log')->touch->lines({ chomp => 1 });
}

sub _database ($self, $number, $keys) {
    my $name      = "server$number";
    my $directory = $self->directory->child($name);
    my %own       = ($self->each->{$name}                              // {})->%*;
    my $software  = Regent::Test::Software->find(delete $own{software} // $self->software)
        // die "${\ $self->software} is not installed; run tools/setup\n";
    $directory->mkpath;
    my $has_disk = $self->disks && $number <= $self->size;
    my %place =
        $self->lab ? $self->lab->add_host($name, own_mounts => $has_disk)->%* : $self->ip ? (ip => $self->ip) : ();
    return Regent::Test::Database->new(
        name     => $name,
        software => $software,
        disk     => $has_disk ? Regent::Test::Disk->new(directory => $directory) : undef,
        $self->port ? (port => $self->port) : (),
        host => Regent::Test::Host->new(
            directory     => $directory,
            key_directory => $keys,
            env           => $self->host_env,
            ssh_ip        => $self->ssh_ip,
            $self->ssh_port ? (ssh_port => $self->ssh_port) : (),
            %place
        ),
        options => { $self->_server_options($software, $number), $self->options->%*, %own },
    );
}

sub _server_options ($self, $software, $number) {
    my $workers = $self->workers // 0;
    my @plugins = $software->is_modern ? qw(source replica) : qw(master slave);
    return (
        server_id          => $number,
        log_bin            => 'bin',
        relay_log          => 'relay',
        log_slave_updates  => 1,
        relay_log_purge    => 0,
        binlog_format      => 'ROW',
        sync_binlog        => 1,
        max_allowed_packet => '1G',
        $self->boots_writable ? () : $software->is_mariadb ? (read_only => 1) : (super_read_only => 1),
        $software->is_mariadb ? (slave_parallel_threads => $workers, gtid_strict_mode => 1)
        : (
            gtid_mode                => $self->gtid ? 'ON' : 'OFF',
            enforce_gtid_consistency => 'ON',
            $software->is_modern ? (replica_parallel_workers => $workers)
            : (
                slave_parallel_workers    => $workers,
                slave_parallel_type       => 'LOGICAL_CLOCK',
                master_info_repository    => 'TABLE',
                relay_log_info_repository => 'TABLE'
            ),
        ),
        !$self->semisync ? ()
        : (
            $software->is_mariadb ? () : (plugin_load => '"' . join(';', map { "semisync_$_.so" } @plugins) . '"'),
            rpl_semi_sync_slave_enabled     => 1,
            rpl_semi_sync_master_timeout    => 1_000_000_000,
            rpl_semi_sync_master_wait_point => 'AFTER_SYNC',
        ),
    );
}

sub DEMOLISH ($self, @) { return $self->stop }

# A guard outlives its SSH session, and ends by itself once its server is gone.
sub stop ($self) {
    return if $$ != ($self->{owner} // 0);
    local ($?, $@) = ($?, $@);
    $_ && $_->slay for (delete $self->{commands} // [])->@*;
    for my $database (map { (delete $self->{$_} // [])->@* } qw(databases strangers)) {
        $database->crash;
        $database->host->stop_sshd;
        next if !$database->disk;
        kill KILL => $database->host->processes;
        $database->disk->unmount;
    }
    return;
}

END { $_ && $_->stop for @LIVE }

1;

__END__

=head1 NAME

Regent::Test::Sandbox - a real cluster in a temporary directory

=head1 SYNOPSIS

    my $box = Regent::Test::Sandbox->new(software => '8.4', gtid => 1, semisync => 1, workers => 4);
    my ($primary, @replicas) = $box->databases;
    my $monitor = $box->monitor;
    $primary->crash;
    my $record = $box->await_operation('failover');

=head1 DESCRIPTION

Starts the servers and an sshd for each, on free loopback ports, as any user, and removes everything when the object
goes. C<semisync> is the number of acknowledgements, with strict settings. C<options> and C<each> (by section name) are
server options; C<settings> and C<sections> go into Regent's config. The passwords are awkward on purpose, and Regent's
account has only the documented privileges.

With C<lab>, a L<Regent::Test::Lab>, each host has a network namespace. With C<disks> too, each datadir is on a
L<Regent::Test::Disk>: the lab's C<cut_power> then loses the page cache, and C<restore_power> gives a new boot id.

=cut
