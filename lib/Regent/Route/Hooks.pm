package Regent::Route::Hooks;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# MHA's hooks, with MHA's arguments in MHA's order: scripts in the field die on any argument they do not know.

use List::Util 'pairmap';
use Regent::Route::Script 'run_script';
use Regent::Util::Error 'fail';

use Class::Tiny 'cluster';

use constant {
    SSH_WHEN_ALIVE =>
        '-o ServerAliveInterval=60 -o ServerAliveCountMax=20 -o StrictHostKeyChecking=no -o ConnectionAttempts=5'
        . ' -o PasswordAuthentication=no -o BatchMode=yes',
    SSH_TO_CHECK => '-o StrictHostKeyChecking=no -o PasswordAuthentication=no -o BatchMode=yes -o ConnectTimeout=',
};

sub withdraw ($self, $change) {
    my $from = $change->{from};
    return $self->_online_change(stop => $from, $change) if $change->{kind} eq 'switch';
    return $self->_require(
        master_ip_failover_script => $from,
        $change, _identity(orig_master_ => $from), _stop_command($change),
        _ssh(orig_master_ => $from), _ssh_options($from, $change->{host_answers})
    );
}

sub publish ($self, $change) {
    my ($from, $to) = @$change{qw(from to)};
    return $self->_online_change(start => $to, $change) if $change->{kind} eq 'switch';
    return $self->_require(
        master_ip_failover_script => $to,
        $change,
        _flags(command => 'start', ssh_user => _ssh_user($to)),
        _identity(orig_master_ => $from), _identity(new_master_ => $to), _flags(new_master_user => $to->{user}),
        _ssh(orig_master_ => $from),      _ssh_options($from, $change->{host_answers}), _ssh(new_master_ => $to),
        _flags(new_master_password => $to->{password}),
    );
}

async sub announce ($self, $change) {
    my $primary = $change->{to};
    my @status  = _flags(command => 'status', ssh_user => _ssh_user($primary));
    my %hook    = (
        master_ip_failover_script => [@status, _identity(orig_master_ => $primary), _ssh(orig_master_ => $primary)],
        shutdown_script => [@status, _flags(host => $primary->{hostname}, ip => $primary->{ip}), _ssh('', $primary)],
    );
    for my $name (sort keys %hook) {
        my $code = await $self->_run($name, $primary, $change, $hook{$name}->@*, _ssh_options($primary, 1));
        fail(hook => "$name --command=status exited with $code") if $code;
    }
    return;
}

# Resolves to 0 (the host is off), 10 (the server is dead, the host is up), or undef without the script.
sub power_off ($self, $change) {
    my $from = $change->{from};
    return $self->_require(
        shutdown_script => $from,
        $change, _stop_command($change),
        _flags(host => $from->{hostname}, ip => $from->{ip}, port => $from->{port}),
        $from->{master_pid_file} ? _flags(pid_file => $from->{master_pid_file}) : (),
        _ssh('', $from), _ssh_options($from, $change->{host_answers}),
    );
}

# Resolves to the script's exit code: anything but 0 is a veto.
sub secondary_check ($self, $primary) {
    return $self->_run(
        secondary_check_script => $primary,
        {},
        _flags(user => _ssh_user($primary)),
        _identity(master_ => $primary),
        _flags(
            master_user     => $primary->{user},
            master_password => $primary->{password},
            ping_type       => $primary->{ping_type}
        ),
        map { s/\A--ssh_options/--options/r } _ssh_options($primary, 0),
    );
}

sub report ($self, $record, $subject, $body) {
    my $config = $self->cluster->config;
    my $host   = sub ($id) { $config->find_server($id)->{hostname} };
    my @active =
        !$record->{opened}
        ? ()
        : (
        new_master_host => $host->($record->{winner}),
        new_slave_hosts => join(',', map { $host->($_) } ($record->{attached} // [])->@*)
        );
    return $self->_require(
        report_script => $config->find_server($record->{primary}),
        {},
        _flags(
            orig_master_host => $host->($record->{primary}),
            @active,
            conf    => $config->file,
            subject => $subject,
            body    => $body
        )
    );
}

# What a script of the first release does not know comes in the environment.
sub alert ($self, $message) {
    my %env = map { ("REGENT_ALERT_\U$_" => $message->{$_} // '') } qw(key state next);
    return $self->_require(
        alert_script => $self->cluster->config->servers->[0],
        { env => \%env },
        _flags($message->%{qw(cluster event severity message)})
    );
}

sub _online_change ($self, $command, $owner, $change) {
    my ($from, $to) = @$change{qw(from to)};
    return $self->_require(
        master_ip_online_change_script => $owner,
        $change,
        _flags(command => $command),
        _identity(orig_master_ => $from), _flags(orig_master_user => $from->{user}),
        _identity(new_master_  => $to),   _flags(new_master_user  => $to->{user}),
        _flags(orig_master_ssh_user => _ssh_user($from), new_master_ssh_user => _ssh_user($to)),
        _ssh(orig_master_ => $from), _ssh_options($from, 1), _ssh(new_master_ => $to),
        $change->{detach_old} ? () : '--orig_master_is_new_slave',
        _flags(orig_master_password => $from->{password}, new_master_password => $to->{password}),
    );
}

async sub _require ($self, $name, @call) {
    my $code = await $self->_run($name, @call);
    fail(hook => "$name exited with $code") if $code && $code != 10;
    return $code;
}

sub _run ($self, $name, $owner, $change, @arguments) {
    return Future->done(undef) if !$owner->{$name};
    my $cluster = $self->cluster;
    $cluster->log->debug("running $name " . join ' ',
        map { s/password=.*/password=xxx/sr } grep { !/\A--body/ } @arguments);
    return run_script(
        name      => $name,
        command   => $owner->{$name},
        arguments => \@arguments,
        seconds   => $owner->{hook_timeout},
        $change->%{qw(abort env)},
        log     => $cluster->log,
        secrets => [$cluster->config->secrets],
    );
}

sub _flags (@pairs) {
    return pairmap { "--$a=" . ($b // '') } @pairs;
}

sub _ssh_user ($server) { return $server->{ssh_user} // scalar getpwuid $> }

sub _identity ($prefix, $server) {
    return _flags(
        "${prefix}host" => $server->{hostname},
        "${prefix}ip"   => $server->{ip},
        "${prefix}port" => $server->{port}
    );
}

sub _stop_command ($change) {
    return _flags(
        $change->{host_answers} ? (command => 'stopssh', ssh_user => _ssh_user($change->{from})) : (command => 'stop'));
}

sub _ssh ($prefix, $server) {
    my ($host, $port) = ($server->{ssh_host} // $server->{hostname}, $server->{ssh_port} // 22);
    return _flags(
        $host ne $server->{hostname} ? ("${prefix}ssh_host" => $host, "${prefix}ssh_ip" => $server->{ssh_address}) : (),
        $port != 22                  ? ("${prefix}ssh_port" => $port)                                              : (),
    );
}

sub _ssh_options ($server, $host_answers) {
    my $own = $server->{ssh_options} // return;
    return _flags(
        ssh_options => ($host_answers ? SSH_WHEN_ALIVE : SSH_TO_CHECK . $server->{ssh_connection_timeout}) . ' '
            . $own =~ tr/"'//dr);
}

1;
