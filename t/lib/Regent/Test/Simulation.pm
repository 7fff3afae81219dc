package Regent::Test::Simulation;

use v5.26;
use warnings;
use experimental 'signatures';

# One seeded history: Regent's real watcher, decisions and operations against a modelled cluster, with a
# failure of the primary or a switch, and a second fault before a random one of the manager's actions.

use List::Util qw(all any first);
use Regent::Util::Async;
use Regent::Cluster;
use Regent::Config;
use Regent::Config::Parameters 'defaults';
use Regent::Util::Json 'from_json';
use Regent::Service::Watcher;
use Regent::Test::Model::Node;
use Regent::Test::Model::Server;
use Regent::Test::Model::Store;
use Regent::Test::Model::World;

use Class::Tiny qw(seed world fault second_fault semisync verbose), { managers => sub { [] }, homes => sub { {} } };

sub _pick (@choices) { return $choices[rand @choices] }

# Returns the broken promises.
sub run ($self) {
    srand $self->seed;
    $self->semisync(_pick(0, 1));
    $self->fault(_pick(qw(crash crash restart power_cut freeze partition switch switch)));
    $self->second_fault(
        _pick(
            qw(manager_dies manager_dies manager_dies manager_pauses replica_dies replica_cut ssh_lost primary_returns split)
        )
    );
    my $world = $self->world($self->_new_world);
    local $Regent::Util::Async::CLOCK = $world;
    local $SIG{__WARN__} = sub ($warning) {
        $world->violate("Perl warns: $warning") if $warning !~ /lost (?:its returning|a sequence) future/i;
    };

    my $first = $self->_start_manager('first');
    $world->run_until($world->now + 0.5 + rand);
    $self->_strike($first);
    $world->after(2 + rand 3, sub { $self->_heal });
    $world->run_until($world->now + 90, sub { $self->{healed} && $self->_is_settled });
    $self->_check_ending if !$world->violations->@*;
    $_->{dead} = 1 for $self->managers->@*;
    return $world->violations->@*;
}

sub description ($self) {
    return sprintf 'seed %d (%s, then %s; %s)', $self->seed, $self->fault, $self->second_fault,
        $self->semisync ? 'semi-sync' : 'asynchronous';
}

sub records ($self) {
    return map {
        my $documents = $_;
        map { from_json($documents->{$_}) } sort grep { /\Ahistory/ } keys %$documents
    } values $self->homes->%*;
}

sub _new_world ($self) {
    my $gtid  = _pick(0, 1);
    my @hosts = map {
        +{
            id           => "192.0.2.$_:3306",
            ip           => "192.0.2.$_",
            server_id    => $_,
            uuid         => sprintf('%036d', $_),
            state        => 'up',
            started_at   => 1,
            sessions     => 0,
            number       => 0,
            ssh          => 1,
            read_only    => 1,
            opened       => 0,
            binlog       => [],
            waiting      => [],
            acknowledges => $self->semisync,
            semisync     => 0,
            pace         => _pick(0.3, 0.6, 0.95),
        }
    } 1 .. _pick(3, 3, 4);
    my ($primary, @replicas) = @hosts;
    @$primary{qw(read_only semisync)} = (0, $self->semisync);
    $_->{channel} = {
        host      => $primary->{ip},
        port      => 3306,
        user      => 'repl',
        by_gtid   => $gtid ? 'auto' : '',
        source    => $primary,
        relay     => [],
        receiving => 1,
        applying  => 1,
        first     => 0,
        received  => 0,
        executed  => 0
        }
        for @replicas;
    $self->{preferred} = _pick(@hosts);
    return Regent::Test::Model::World->new(
        hosts   => \@hosts,
        gtid    => $gtid,
        on_call => sub ($actor) { $self->_count_call($actor) }
    );
}

# An asynchronous primary that is cut off but alive can only be replaced unfenced, which the promises exclude.
sub _start_manager ($self, $home) {
    my $world   = $self->world;
    my $actor   = { id => "manager $home", home => $home };
    my %setting = (
        defaults()->%*,
        failure_timeout   => 1,
        ping_interval     => 1,
        failover_cooldown => 0,
        repl_password     => 'x',
        repoint_timeout   => 5,
        lock_timeout      => 40,
        manager_workdir   => '/none',
        require_fence     => $self->fault =~ /partition|freeze|switch/ ? 1 : 0
    );
    my @configs = map {
        +{
            %setting, $_->%{qw(id ip)},
            hostname         => $_->{ip},
            section          => $_->{id},
            candidate_master => $_ == $self->{preferred} ? 1 : 0
        }
    } $world->hosts->@*;
    my @parts   = map { [world => $world, actor => $actor, config => $_, host => $world->host($_->{id})] } @configs;
    my @servers = map { Regent::Test::Model::Server->new(@$_) } @parts;
    my $cluster = Regent::Cluster->new(
        config      => Regent::Config->new(name => $home, servers => \@configs, binlog_servers => []),
        server_list => \@servers,
        nodes       =>
            { map { $_->config->{id} => $_ } map { Regent::Test::Model::Node->new(@$_, servers => \@servers) } @parts },
        store => Regent::Test::Model::Store->new(
            world     => $world,
            actor     => $actor,
            documents => $self->homes->{$home} //= {}
        ),
        log => $self->{log} = Regent::Util::Log->new(silent => !$self->verbose, name => $home),
    );
    $cluster->log->add_listener(
        sub ($level, $text) { $world->violate($text) if $text =~ /\Aunexpected| at \S+ line \d/ });
    local $world->{actor} = $actor;
    $actor->{watcher} = Regent::Service::Watcher->new(cluster => $cluster);
    $actor->{running} = $actor->{watcher}->run->on_done(sub (@) { $actor->{dead} = 1 });
    push $self->managers->@*, $actor;
    return $actor;
}

sub _strike ($self, $actor) {
    my ($world,   $fault)    = ($self->world, $self->fault);
    my ($primary, @replicas) = $world->hosts->@*;
    $self->{countdown} = int rand($fault eq 'switch' ? 70 : 60);
    if ($self->second_fault eq 'split' && $fault ne 'switch') {
        $world->cuts->{"manager first $replicas[-1]{id}"} = 1;
        $world->cuts->{"manager second $_->{id}"}         = 1 for @replicas[0 .. $#replicas - 1], $primary;
        $self->homes->{second}                            = { $self->homes->{first}->%* };
        $self->_start_manager('second');
    }
    $world->stop_server($primary)                                   if $fault =~ /crash|restart|power_cut/;
    $world->after(rand 0.5, sub { $world->start_server($primary) }) if $fault eq 'restart';
    $world->cuts->{ $primary->{id} } = 1        if $fault =~ /power_cut|partition/;
    $primary->{state}                = 'frozen' if $fault eq 'freeze';
    local $world->{actor} = $actor;
    $actor->{watcher}->desk->handle({ action => 'switch' })->else_done->retain if $fault eq 'switch';
    return;
}

# Counts the calls that an operation makes.
sub _count_call ($self, $actor) {
    return
           if !defined $self->{countdown}
        || !$actor->{watcher}
        || !$actor->{watcher}->manager->operation
        || $self->{countdown}--;
    my ($world,   $fault)    = ($self->world, $self->second_fault);
    my ($primary, @replicas) = $world->hosts->@*;
    $self->{struck_in} = join ' ', map { $_->kind, $_->record->{step} // 'lock' } $actor->{watcher}->manager->operation;
    $self->{log}->info("*** $fault in $self->{struck_in}");
    delete $self->{countdown};
    return if $self->{healed};

    if ($fault eq 'manager_dies') {
        $actor->{dead} = 1;
        $world->after(rand 2, sub { $self->_start_manager($actor->{home}) });
    }
    if ($fault eq 'manager_pauses') {
        $actor->{paused_until} = $world->now + 3 + rand 3;
        $world->after(0.1, sub { $self->_start_manager('second') });
    }
    $world->stop_server(_pick(@replicas)) if $fault eq 'replica_dies';
    $world->cuts->{ _pick(grep { $_->{read_only} } @replicas)->{id} } = 1 if $fault eq 'replica_cut';
    _pick($world->hosts->@*)->{ssh} = 0 if $fault eq 'ssh_lost';
    $self->_revive($primary) if $fault eq 'primary_returns';
    return;
}

sub _revive ($self, $host) {
    delete $self->world->cuts->{ $host->{id} };
    return $self->world->start_server($host);
}

sub _heal ($self) {
    $self->{log}->info('*** all is healed');
    $self->world->cuts({});
    $_->{ssh} = 1 for $self->world->hosts->@*;
    $self->_revive($_) for $self->world->hosts->@*;
    return $self->{healed} = 1;
}

sub _primary ($self) {
    my @writable = grep { !$_->{read_only} && $_->{state} eq 'up' } $self->world->hosts->@*;
    return @writable == 1 && (!$writable[0]{semisync} || $self->world->ackers($writable[0])) && $writable[0];
}

sub _is_settled ($self) {
    my @alive = grep { !$_->{dead} } $self->managers->@*;
    return 0
        if !$self->_primary
        || any { $_->{watcher}->manager->operation || ($_->{paused_until} // 0) >= $self->world->now } @alive;
    return any { !$self->homes->{ $_->{home} }{journal} && $_->{watcher}->state eq 'watching' } @alive;
}

sub _check_ending ($self) {
    my $world   = $self->world;
    my $primary = $self->_primary;
    if (!$primary) {
        my $waits_for_operator = any { $_->{mismatch} } $self->records;
        return $waits_for_operator || $world->violate('the cluster was left without a working primary');
    }
    $world->{is_quiet} = 1;
    my @replicas = grep { ($world->is_flowing($_) || 0) == $primary && $_->{channel}{applying} } $world->hosts->@*;
    $world->step until all { ($_->{channel}{executed} // -1) >= $primary->{binlog}->@* } @replicas;
    $world->violate("$_->{id} differs from the primary")
        for grep { join(' ', sort $_->{binlog}->@*) ne join ' ', sort $primary->{binlog}->@* } @replicas;

    $world->violate("the primary $primary->{id} is left replicating") if ($primary->{channel} // {})->{receiving};

    my @lost = grep { !$primary->{has}{$_} } $world->acknowledged->@*;
    my @verdicts =
        map { $_->{verdict} ? $_->{verdict}{name} : $_->{kind} eq 'failover' && $_->{position} ? 'unknown' : () }
        $self->records;
    $world->violate("acknowledged writes were lost: @lost")
        if @lost && ($self->semisync || all { $_ eq 'lossless' } @verdicts);
    return;
}

1;
