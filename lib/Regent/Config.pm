package Regent::Config;

use v5.26;
use warnings;
use experimental 'signatures';

# A cluster's settings. From highest to lowest precedence: a server's section, init_conf_load_script,
# [server default], the global file, the built-in defaults.

use File::Basename 'basename';
use List::Util qw(all first);
use Path::Tiny 'path';
use Socket qw(NI_NUMERICHOST NIx_NOSERV SOCK_STREAM getaddrinfo getnameinfo);
use Regent::Config::File;
use Regent::Config::Parameters qw(defaults parameter);
use Regent::Util::Error 'fail';
use Regent::Util::Json 'to_json';

use Class::Tiny qw(file name servers binlog_servers warnings unused options);

use constant GLOBAL_FILE => '/etc/masterha_default.cnf';

# Each may come from a file instead, named by NAME_file.
my @SECRETS = qw(password repl_password etcd_password consul_token webhook_url);

# %options: global (a file), defaults and overrides (hashes of parameters; a default may be a sub of the others).
sub load ($class, $file, %options) {
    my $self = $class->new(
        file     => $file,
        name     => name_of($file),
        options  => \%options,
        warnings => [],
        unused   => {},
    );
    my $global   = $options{global} // (-e GLOBAL_FILE ? GLOBAL_FILE : undef);
    my @sections = $self->_sections_of(Regent::Config::File->read_file($file));
    my @layers   = grep { $_->{name} eq 'server default' }
        ($global ? $self->_sections_of(Regent::Config::File->read_file($global)) : ()), @sections;
    push @layers, $self->_script_layer(@layers);
    $self->_drop_own_parameters($_) for @layers;

    $self->servers([map { $self->_server($_, @layers) } _in_order(grep { $_->{name} =~ /\Aserver\S/ } @sections)]);
    $self->binlog_servers([map { $self->_server($_, @layers) } grep { $_->{name} =~ /\Abinlog/ } @sections]);
    $self->_validate;
    return $self;
}

sub name_of ($file) { return basename($file) =~ s/(?<=.)\.[^.]*\z//r }

sub reloaded ($self) { return ref($self)->load($self->file, $self->options->%*) }

sub is_like ($self, $other) {
    return to_json([$self->servers, $self->binlog_servers]) eq to_json([$other->servers, $other->binlog_servers]);
}

# A setting of the whole cluster: as in MHA, the first server's value governs.
sub get ($self, $name) { return $self->servers->[0]{$name} }

# Several clusters may share a manager_workdir, so each has a directory of its own in it.
sub state_directory ($self) {
    my $home =
        $> == 0 || (getpwuid($>) // '') eq 'regent'
        ? '/var/lib/regent'
        : ($ENV{HOME} // (getpwuid $>)[7]) . '/.local/state/regent';
    return ($self->get('manager_workdir') // $home) . '/' . $self->name . '.regent';
}

# $name is a section name, a host or host:port.
sub find_server ($self, $name) {
    my @found = grep { $_->{section} eq $name } $self->servers->@*;
    @found = grep {
        my $server = $_;
        grep { lc $name eq lc || lc $name eq lc _id($_, $server->{port}) } @$server{qw(hostname ip)}
    } $self->servers->@* if !@found;
    return $found[0] if @found == 1;
    my $choices = join ', ', map { "$_->{id} ($_->{section})" } @found ? @found : $self->servers->@*;
    return fail(
        usage => "'$name' names " . (@found ? 'several servers' : 'no configured server') . "; use one of $choices");
}

sub binlog_directories ($server) {
    return split /\s*,\s*/, $server->{master_binlog_dir} // '/var/lib/mysql,/var/log/mysql';
}

sub addresses_of ($host) {
    my ($error, @found) = getaddrinfo($host, undef, { socktype => SOCK_STREAM });
    return map { (getnameinfo($_->{addr}, NI_NUMERICHOST, NIx_NOSERV))[1] } $error ? () : @found;
}

sub _id ($host, $port) { return $host =~ /:/ ? "[$host]:$port" : "$host:$port" }

sub _sections_of ($self, $parsed) {
    push $self->warnings->@*, $parsed->{warnings}->@*;
    for my $section ($parsed->{sections}->@*) {
        $self->unused->{$_} = parameter($_)->{unused} for grep { parameter($_)->{unused} } keys $section->{values}->%*;
    }
    return $parsed->{sections}->@*;
}

sub _script_layer ($self, @layers) {
    my $layer  = first { exists $_->{values}{init_conf_load_script} } reverse @layers;
    my $script = ($layer // return)->{values}{init_conf_load_script} // return;
    open my $output, '-|', 'timeout', 30, '/bin/sh', '-c', $script
        or fail(usage => "cannot run init_conf_load_script: $!");
    my $text = do { local $/ = undef; <$output> };
    close $output
        or
        fail(usage => "$layer->{places}{init_conf_load_script}: init_conf_load_script failed with status " . ($? >> 8));
    return $self->_sections_of(
        Regent::Config::File->read_text("[server default]\n$text", 'the output of init_conf_load_script,'));
}

sub _drop_own_parameters ($self, $layer) {
    for my $name (sort grep { parameter($_)->{own} } keys $layer->{values}->%*) {
        fail(usage =>
                "$layer->{places}{$name}: hostname stands in [server default]. Start a [serverN] section above it.")
            if $name eq 'hostname';
        push $self->warnings->@*, "$layer->{places}{$name}: $name has no effect here; move it to a server's section";
        delete $layer->{values}{$name};
    }
    return;
}

sub _in_order (@sections) {
    my %number = map { $_->{name} => ($_->{name} =~ /(\d+)/a)[0] // -1 } @sections;
    %number = map { $_ => 0 } keys %number if !all { $_ >= 0 } values %number;
    my @sorted = sort { $number{ $a->{name} } <=> $number{ $b->{name} } || $a->{name} cmp $b->{name} } @sections;
    return @sorted;
}

sub _server ($self, $section, @layers) {
    my %default = (defaults()->%*, ($self->options->{defaults} // {})->%*);
    my %server  = (section => $section->{name}, where => $section->{where});
    for my $layer (@layers, $section) {
        delete @server{ map { "${_}_file" } grep { exists $layer->{values}{$_} } @SECRETS };
        %server = (%server, $layer->{values}->%*, places => { ($server{places} // {})->%*, $layer->{places}->%* });
    }
    %server = (%server, ($self->options->{overrides} // {})->%*);
    $server{$_} //= $default{$_}             for grep { !ref $default{$_} } keys %default;
    $server{$_} //= $default{$_}->(\%server) for grep { ref $default{$_} } keys %default;

    my $host = $server{hostname}
        // fail(usage => "$section->{where}: [$section->{name}] has no hostname. Add hostname=HOST.");
    $server{ip} //= (addresses_of($host))[0]
        // fail(usage => "$server{places}{hostname}: cannot resolve $host. Correct the name, or add ip=ADDRESS.");
    $server{id}          = _id($host, $server{port});
    $server{ssh_address} = (addresses_of($server{ssh_host}))[0] // $server{ssh_host} if $server{ssh_host};
    $server{failure_timeout} //= 3 * $server{ping_interval};
    $server{$_} = _secret_from_file(\%server, "${_}_file") for grep { $server{"${_}_file"} } @SECRETS;
    fail(usage => "$server{where}: webhook_url must start with http:// or https://")
        if ($server{webhook_url} // 'http://') !~ m{\Ahttps?://};
    return \%server;
}

sub _secret_from_file ($server, $name) {
    my $text = eval { path($server->{$name})->slurp_raw }
        // fail(usage => "$server->{places}{$name}: cannot read $server->{$name}: $!");
    $text =~ s/\A\xef\xbb\xbf|[\r\n]+\z//g;
    fail(usage => "$server->{places}{$name}: $server->{$name} must hold the value alone, on one line")
        if $text =~ /[\r\n\0]/;
    return $text;
}

sub _validate ($self) {
    my @servers = $self->servers->@*;
    fail(usage => $self->file
            . ': a cluster needs two servers or more. Add sections such as [server1] with hostname=HOST.')
        if @servers < 2;
    my %at;
    for my $server (@servers) {
        my $twin = $at{"$server->{ip} $server->{port}"} //= $server;
        fail(usage =>
                "$server->{where}: [$server->{section}] has the address and port of [$twin->{section}]. Correct or remove one."
        ) if $twin != $server;
        fail(usage => "$server->{places}{vip}: vip needs vip_interface, such as vip_interface=eth0")
            if $server->{vip} && !$server->{vip_interface};
    }
    fail(usage =>
            "$servers[0]{places}{self_fence}: self_fence needs three servers or more: in a pair, losing the replica would close the primary"
    ) if $self->get('self_fence') && (grep { !$_->{ignore_fail} } @servers) < 3;
    return;
}

1;
