package Regent::Config;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A cluster's settings. From highest to lowest precedence: a server's section, init_conf_load_script,
# [server default], the global file, the built-in defaults.

use File::Basename 'basename';
use List::Util qw(all first uniq);
use Regent::Config::Edit 'section_text';
use Regent::Config::File;
use Regent::Config::Parameters qw(defaults parameter);
use Regent::Config::Validation 'validate';
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Json 'to_json';
use Regent::Util::Program 'output_of';
use Socket   qw(NI_NUMERICHOST NIx_NOSERV SOCK_STREAM getaddrinfo getnameinfo);
use Storable qw(freeze thaw);

use Class::Tiny qw(file name servers binlog_servers unused options), { warnings => sub { [] } };

use constant GLOBAL_FILE => '/etc/masterha_default.cnf';
use constant { LOAD_SECONDS => 30, LARGEST_SECRET => 64 * 1024, LARGEST_RESULT => 64 * 1024 * 1024 };

# Each may come from a file instead, named by NAME_file.
my @SECRETS = qw(password repl_password etcd_password proxysql_password consul_token webhook_url);

# %options: global (a file), text (instead of the file's), defaults and overrides (hashes of parameters; a default may be a sub of the others).
sub load ($class, $file, %options) { return $class->loading($file, %options)->get }

# The same, as a Future.
async sub loading ($class, $file, %options) {
    my $self     = $class->_blank($file, \%options);
    my $sections = await $self->_read_sections;
    return $self->_adopt($self->_resolve($sections));
}

# For a process that is watching meanwhile: a child waits for the name service and for the files of secrets.
async sub reloaded ($self, $abort = undef) {
    my $fresh    = $self->_blank_copy;
    my $sections = await $fresh->_read_sections($abort);
    my $resolve  = sub () {
        my $result = eval { $fresh->_resolve($sections) } // { error => error_text($@) };
        return syswrite(STDOUT, freeze $result) ? 0 : 1;
    };
    my $frozen = await output_of(
        name       => 'the look-up of host names and secrets',
        code       => $resolve,
        seconds    => LOAD_SECONDS,
        most_bytes => LARGEST_RESULT,
        abort      => $abort
    );
    my $result = thaw $frozen;
    fail(usage => $result->{error}) if $result->{error};
    return $fresh->_adopt($result);
}

# The same settings for other members. It fails if they make no valid cluster.
sub with_servers ($self, @servers) {
    my %resolved = (servers => [_in_order(section => @servers)], binlog_servers => $self->binlog_servers);
    return ref($self)->new(%$self)->_adopt(\%resolved);
}

# Resolves to what a server's settings would be with these defaults, before there is a file.
async sub template ($class, $global, @defaults) {
    my $self = $class->_blank('', { global => $global, text => section_text('server default', @defaults) });
    return await $self->server_from("[server1]\nhostname=localhost\nip=127.0.0.1");
}

# Resolves to the server that the text of a further section would give.
async sub server_from ($self, $text) {
    my $layers = (await $self->_blank_copy->_read_sections)->{layers};
    my ($section) = Regent::Config::File->read_text($text, 'the new section,')->{sections}->@*;
    return $self->_server($section, @$layers);
}

sub name_of ($file) { return basename($file) =~ s/(?<=.)\.[^.]*\z//r }

sub is_like ($self, $other) { return $self->{fingerprint} eq $other->{fingerprint} }

sub secrets ($self) {
    return uniq grep { length } map { @$_{@SECRETS} } $self->servers->@*;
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
        grep { lc $name eq lc || lc $name eq lc id_of($_, $server->{port}) } @$server{qw(hostname ip)}
    } $self->servers->@* if !@found;
    return $found[0] if @found == 1;
    my $choices = join ', ', map { "$_->{id} ($_->{section})" } @found ? @found : $self->servers->@*;
    return fail(
        usage => "'$name' names " . (@found ? 'several servers' : 'no configured server') . "; use one of $choices");
}

sub binlog_directories ($server) {
    return split /\s*,\s*/, $server->{master_binlog_dir} // '/var/lib/mysql,/var/log/mysql';
}

# Where a replica finds $server. One that has known its source by address is given an address.
sub replication_address ($server, $former_host) {
    my $own = $former_host =~ /\A[\d.]+\z|:/ ? $server->{ip} : $server->{hostname};
    return (host => $server->{repl_host} // $own, port => $server->{repl_port} // $server->{port});
}

sub addresses_of ($host) {
    my ($error, @found) = getaddrinfo($host, undef, { socktype => SOCK_STREAM });
    return map { (getnameinfo($_->{addr}, NI_NUMERICHOST, NIx_NOSERV))[1] } $error ? () : @found;
}

sub id_of ($host, $port) { return $host =~ /:/ ? "[$host]:$port" : "$host:$port" }

sub _blank ($class, $file, $options) {
    return $class->new(file => $file, name => name_of($file), options => $options, unused => {});
}

sub _blank_copy ($self) { return ref($self)->_blank($self->file, $self->options) }

# Resolves to the file's own sections, and the layers of defaults under them.
async sub _read_sections ($self, $abort = undef) {
    my $global = $self->options->{global} // (-e GLOBAL_FILE ? GLOBAL_FILE : undef);
    my $text   = $self->options->{text};
    my @own    = $self->_sections_of(
        $text ? Regent::Config::File->read_text($text, 'the options,') : Regent::Config::File->read_file($self->file));
    my @global = $global ? $self->_sections_of(Regent::Config::File->read_file($global)) : ();
    my @layers = grep { $_->{name} eq 'server default' } @global, @own;
    push @layers, await $self->_script_layer($abort, @layers);
    $self->_drop_own_parameters($_) for @layers;
    return { own => \@own, layers => \@layers };
}

sub _resolve ($self, $sections) {
    my @servers        = _in_order(name => grep { $_->{name} =~ /\Aserver\S/ } $sections->{own}->@*);
    my @binlog_servers = grep { $_->{name} =~ /\Abinlog/ } $sections->{own}->@*;
    return {
        servers        => [map { $self->_server($_, $sections->{layers}->@*) } @servers],
        binlog_servers => [map { $self->_server($_, $sections->{layers}->@*) } @binlog_servers],
    };
}

sub _adopt ($self, $resolved) {
    $self->$_($resolved->{$_}) for qw(servers binlog_servers);
    $self->{fingerprint} = to_json([map { _meaning_of($_) } $self->servers->@*, $self->binlog_servers->@*]);
    validate($self);
    return $self;
}

# As text, since using a value can turn it from a string into a number; and without the lines where things stand.
sub _meaning_of ($server) {
    my @names = grep { defined $server->{$_} && !/\A(?:where|places)\z/ } keys %$server;
    return { map { $_ => "$server->{$_}" } @names };
}

sub _sections_of ($self, $parsed) {
    push $self->warnings->@*, $parsed->{warnings}->@*;
    for my $section ($parsed->{sections}->@*) {
        $self->unused->{$_} = parameter($_)->{unused} for grep { parameter($_)->{unused} } keys $section->{values}->%*;
    }
    return $parsed->{sections}->@*;
}

async sub _script_layer ($self, $abort, @layers) {
    my $layer   = first { exists $_->{values}{init_conf_load_script} } reverse @layers;
    my $script  = ($layer // return)->{values}{init_conf_load_script} // return;
    my $running = output_of(
        name       => 'init_conf_load_script',
        command    => ['/bin/sh', '-c', $script],
        seconds    => LOAD_SECONDS,
        most_bytes => Regent::Config::File::LARGEST,
        abort      => $abort
    );
    my $text = eval { await $running } // fail(usage => "$layer->{places}{init_conf_load_script}: " . error_text($@));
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

sub _in_order ($key, @sections) {
    my %number = map { $_->{$key} => ($_->{$key} =~ /(\d+)/a)[0] // -1 } @sections;
    %number = map { $_ => 0 } keys %number if !all { $_ >= 0 } values %number;
    my @sorted = sort { $number{ $a->{$key} } <=> $number{ $b->{$key} } || $a->{$key} cmp $b->{$key} } @sections;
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
    $server{id}          = id_of($host, $server{port});
    $server{ssh_address} = (addresses_of($server{ssh_host}))[0] // $server{ssh_host} if $server{ssh_host};
    $server{failure_timeout} //= 3 * $server{ping_interval};
    $server{auto_rewind}     //= $server{auto_rejoin};
    $server{$_} = _secret_from_file(\%server, "${_}_file") for grep { $server{"${_}_file"} } @SECRETS;
    fail(usage => "$server{where}: webhook_url must start with http:// or https://")
        if ($server{webhook_url} // 'http://') !~ m{\Ahttps?://};
    return \%server;
}

sub _secret_from_file ($server, $name) {
    my $text = Regent::Config::File::first_bytes($server->{$name}, LARGEST_SECRET + 1)
        // fail(usage => "$server->{places}{$name}: cannot read $server->{$name}: $!");
    fail(usage => "$server->{places}{$name}: $server->{$name} has more than 64 kB; is it the right file?")
        if length $text > LARGEST_SECRET;
    $text =~ s/\A\xef\xbb\xbf|[\r\n]+\z//g;
    fail(usage => "$server->{places}{$name}: $server->{$name} must hold the value alone, on one line")
        if $text =~ /[\r\n\0]/;
    return $text;
}

1;
