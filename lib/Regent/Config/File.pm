package Regent::Config::File;

use v5.26;
use warnings;
use experimental 'signatures';

# Reads one file in MHA's format into sections. Config::Tiny, whose syntax this is, gets a line at a time:
# given the whole file it would merge repeated sections and keys, and forget where they stood.
# No message quotes a line, since any line may hold a password.

use Config::Tiny;
use List::Util qw(any min);
use List::UtilsBy 'min_by';
use Regent::Config::Parameters qw(parameter parameter_names read_value);
use Regent::Util::Error 'fail';

use constant {
    LARGEST       => 1024 * 1024,
    LONGEST_LINE  => 8192,
    LONGEST_GAP   => 200,
    MOST_SERVERS  => 100,
    MOST_WARNINGS => 20
};
use constant DEFAULT => 'server default';

# Returns { sections => [{ name, where, values, places }], warnings }.
sub read_file ($class, $file) {
    fail(usage => "$file is a directory; name a config file") if -d $file;
    my $text = first_bytes($file, LARGEST + 1) // fail(usage => "cannot read the config file $file: $!");
    fail(usage => "$file is larger than 1 MB; is it a config file?")             if length $text > LARGEST;
    fail(usage => "$file is not plain text (UTF-16, perhaps); save it as UTF-8") if $text =~ /\0/;
    return $class->read_text($text =~ s/\A\xef\xbb\xbf//r, $file);
}

sub read_text ($class, $text, $origin) {
    my $self   = bless { sections => [], warnings => [] }, $class;
    my $number = 0;
    for my $line (split /\r\n|\n|\r/, $text) {
        $self->{where} = "$origin line " . ++$number;
        $self->_reject('this line is longer than 8192 bytes') if length $line > LONGEST_LINE;
        $line =~ s/\A(?:[ \t]|\xc2\xa0)+|(?<![ \t])[ \t]+\z//g;
        next if $line =~ m{\A(?:\z|[#;]|//)};
        $self->_reject('this line has more than ' . LONGEST_GAP . ' spaces in a row. Remove them.')
            if _has_long_gap($line);
        $line =~ /\A\[/ ? $self->_section($line) : $self->_setting($line);
    }
    my @untold = splice $self->{warnings}->@*, min(MOST_WARNINGS, scalar $self->{warnings}->@*);
    push $self->{warnings}->@*, "$origin has " . @untold . ' more repeated parameters' if @untold;
    return { $self->%{qw(sections warnings)} };
}

# A device or a pipe has no size to ask for, and may have no end.
sub first_bytes ($file, $most) {
    open my $handle, '<:raw', $file or return;
    my $count = read($handle, my $bytes, $most);
    close $handle;
    return defined $count ? $bytes : undef;
}

# Patterns take quadratic time over a run of spaces.
sub _has_long_gap ($line) {
    return any { length > LONGEST_GAP } $line =~ /(\s+)/ga;
}

sub _section ($self, $line) {
    my ($name) = $line =~ m{\A\[\s*([^\]]*?)\s*\]\s*(?:(?:[#;]|//).*)?\z}a
        or $self->_reject('a section header looks like [server1], alone on its line');
    $self->_reject("[$name] would be read as a server. Did you mean [server default]?")
        if $name ne DEFAULT && $name =~ /\Aserver[\s_-]*defaults?\z/i;
    $self->_reject(
        "unknown section [$name]. Sections are [server default], [server1], [server2], ... and [binlog1], ...")
        if $name ne DEFAULT && $name !~ /\A(?:server|binlog)\S/;

    my ($earlier) = grep { $_->{name} eq $name } $self->{sections}->@*;
    $self->_reject("[$name] is already defined at $earlier->{where}. Give each server a section name of its own.")
        if $earlier && $name ne DEFAULT;
    my $servers = grep { $_->{name} ne DEFAULT } $self->{sections}->@*;
    $self->_reject('a cluster has at most ' . MOST_SERVERS . ' servers. Give each cluster a file of its own.')
        if $name ne DEFAULT && $servers == MOST_SERVERS;
    $self->{section} = $earlier // { name => $name, where => $self->{where}, values => {}, places => {} };
    push $self->{sections}->@*, $self->{section} if !$earlier;
    return;
}

sub _setting ($self, $line) {
    my ($name, $text) = $line =~ /\A([\w.-]+)[ \t]*=[ \t]*(.*)\z/a
        or $self->_reject('expected name=value, a [section] or a # comment');
    my $section = $self->{section}
        // $self->_reject("$name stands above the first section. Put [server default] before it.");
    my $parameter = parameter($name) // $self->_reject("unknown parameter $name." . _suggestion($name));
    $self->_reject("$name has typographic quotes. Use plain ones, or none.")
        if $parameter->{type} ne 'secret' && $text =~ /\A\xe2\x80[\x98\x9c]/;

    my ($value, $expected) = read_value($name, _before_semicolon($text, $parameter->{type}));
    $self->_reject("$name must be $expected") if $expected;

    if (my $earlier = $section->{places}{$name}) {
        $self->_reject("[$section->{name}] already has a hostname at $earlier. Start a new section for each server.")
            if $name eq 'hostname';
        push $self->{warnings}->@*, "$self->{where}: $name repeats $earlier; the later one counts"
            if ($value // '') ne ($section->{values}{$name} // '');
    }
    $section->{values}{$name} = $value;
    $section->{places}{$name} = $self->{where};
    return;
}

# Config::Tiny ends a value at " ; ", but a quoted value is exact, and so are bytes beyond ASCII.
sub _before_semicolon ($text, $type) {
    return $text if $text !~ /[ \t];[ \t]/;
    return $text if $text =~ /\A(["']).*\1\z/ && ($type eq 'secret' || $type eq 'command');
    return $1    if $text =~ /\A((["']).*?\2)(?:[ \t]+;[ \t]|\z)/;
    return Config::Tiny->read_string("value=$text")->{_}{value};
}

sub _suggestion ($name) {
    require Text::Levenshtein;
    my %distance = map { $_ => Text::Levenshtein::distance(lc substr($name, 0, 60), $_) } parameter_names;
    my $nearest  = min_by { $distance{$_} } sort keys %distance;
    return $distance{$nearest} <= 1 + length($name) / 3 ? " Did you mean $nearest?" : ' See docs/configuration.md.';
}

sub _reject ($self, $why) { return fail(usage => "$self->{where}: $why") }

1;
